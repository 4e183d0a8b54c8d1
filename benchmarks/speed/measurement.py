"""Every measurement has a process of its own, so that its peak memory is its own too. Linux only."""

import io
import multiprocessing
import os
import re
import statistics
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout, suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import NamedTuple

import psutil
import torch

GIB = 2**30
COLUMNS = ("measurement", "baseline", "s", "GiB", "ours: s", "GiB", "time ratio", "remark")


class Cost(NamedTuple):
    seconds: float
    gib: float | None = None

    def format_cells(self):
        seconds = f"{self.seconds:,.0f}" if self.seconds >= 100 else f"{self.seconds:.3g}"
        return [seconds, f"{self.gib:.2f}" if self.gib else ""]


class Row(NamedTuple):
    title: str
    baseline: str
    baseline_cost: Cost | None
    cost: Cost
    remark: str = ""

    def format_cells(self):
        baseline_cells = self.baseline_cost.format_cells() if self.baseline_cost else ["", ""]
        ratio = f"{self.cost.seconds / self.baseline_cost.seconds:.2g}" if self.baseline_cost else ""
        return [self.title, self.baseline, *baseline_cells, *self.cost.format_cells(), ratio, self.remark]


def time_call(function, repeats=1, warm_up=False):
    """The median."""
    times = []
    for _ in range(warm_up + repeats):
        start_time = time.perf_counter()
        function()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start_time)
    return statistics.median(times[warm_up:])


def _read_peak_gib(pid):
    # Not `ru_maxrss`, which a process inherits from its parent.
    match = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(match[1]) * 1024 / GIB if match else 0


def _call_with_peak_memory(function, arguments):
    with redirect_stdout(io.StringIO()):
        result = function(*arguments)
    return result, torch.cuda.max_memory_allocated() / GIB if torch.cuda.is_initialized() else _read_peak_gib("self")


def run_in_subprocess(function, *arguments):
    """The result, and the peak memory: the GPU's if one was used."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_call_with_peak_memory, function, arguments).result()


def measure_function(function, *arguments):
    """For a function that returns seconds."""
    return Cost(*run_in_subprocess(function, *arguments))


def measure_command(*arguments, status=0):
    """Peak memory is that of its largest process."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    python_path = os.pathsep.join(filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PATH": path, "PYTHONPATH": python_path}
    with TemporaryFile("w+") as log:
        start_time, peak = time.perf_counter(), 0
        process = psutil.Popen([*map(str, arguments)], env=environment, stdout=log, stderr=subprocess.STDOUT)
        while process.poll() is None:
            with suppress(OSError, psutil.Error):
                peak = max(peak, *(_read_peak_gib(each.pid) for each in (process, *process.children(recursive=True))))
            time.sleep(min(0.5, (time.perf_counter() - start_time) / 100))
        cost = Cost(time.perf_counter() - start_time, peak)
        log.seek(0)
        if process.returncode != status:
            raise RuntimeError(f"{arguments} ended with {process.returncode}:\n{log.read()}")
    return cost
