import os
import platform
import subprocess
import sys

import pytest

_PAGE_FAULT_SCRIPT = """
import resource
from nnunet_mlm.runtime.allocator import reuse_freed_memory

def count_page_faults(size=2**26):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    b"x" * size
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

default_count = [count_page_faults(), count_page_faults()][1]
reuse_freed_memory()
print(default_count, [count_page_faults(), count_page_faults()][1])
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="requires glibc")
def test_freed_memory_is_reused_without_page_faults():
    environment = {name: value for name, value in os.environ.items() if not name.startswith("MALLOC_")}
    default_count, tuned_count = map(
        int, subprocess.check_output([sys.executable, "-c", _PAGE_FAULT_SCRIPT], env=environment).split()
    )
    assert tuned_count < default_count / 10
