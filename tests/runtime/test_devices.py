from contextlib import nullcontext

import pytest
import torch

from nnunet_mlm import InputError
from nnunet_mlm.runtime.devices import select_device, select_precision, use_device


@pytest.fixture
def two_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)


@pytest.mark.parametrize(("name", "expected"), [(None, "cuda"), ("cpu", "cpu"), ("cuda:1", "cuda:1")])
def test_the_requested_device_overrides_the_default(two_gpus, name, expected):
    assert select_device(name) == torch.device(expected)


@pytest.mark.parametrize(("name", "message"), [("cuda:2", "finds 2 GPU"), ("mps", "not supported"), ("0", "cuda:N")])
def test_an_unavailable_device_is_rejected(two_gpus, name, message):
    with pytest.raises(InputError, match=message):
        select_device(name)


@pytest.mark.parametrize(("capability", "expected"), [((7, 5), torch.float16), ((8, 6), torch.bfloat16)])
def test_a_gpu_without_bfloat16_uses_float16(monkeypatch, capability, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert select_precision(torch.device("cuda")) == expected


def test_cudnn_benchmarks_only_while_a_gpu_is_in_use(two_gpus, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    with use_device("cuda:1"):
        assert torch.backends.cudnn.benchmark
    with use_device("cpu"):
        assert not torch.backends.cudnn.benchmark
