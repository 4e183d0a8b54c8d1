"""Runs the workflows on a simulated second device, which rejects the operations that CUDA rejects."""

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

import nnunet_mlm
from tests.adaptation.test_mean_teacher import create_method
from tests.helpers import adapt, copy_first_scan, read_voxels

CPU, OTHER = torch.device("cpu"), torch.device("cpu", 1)
_CROSS_DEVICE_FUNCTIONS = {"copy_", "__set__", "_has_compatible_shallow_copy_type"}
_HOST_READ_FUNCTIONS = {"item", "tolist", "cpu", "nonzero", "unique", "__bool__", "__int__", "__float__"}


def is_on_other_device(tensor):
    return getattr(tensor.untyped_storage(), "is_on_other_device", False)


class SecondDevice(TorchFunctionMode):
    """Tensors stay on the CPU, and a flag on their storage records the simulated device."""

    def __init__(self):
        super().__init__()
        self.host_reads = []
        """The calls for which a GPU's host would have waited."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, leaves = function.__name__, tree_leaves((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        uses_other_device = any(map(is_on_other_device, tensors))
        if function == Tensor.device.__get__:
            return OTHER if uses_other_device else CPU
        if uses_other_device and name in ("numpy", "__array__"):
            raise TypeError("A tensor on another device was given to NumPy.")
        has_mask_index = name == "__getitem__" and any(leaf.dtype == torch.bool for leaf in tensors[1:])
        if uses_other_device and (name in _HOST_READ_FUNCTIONS or has_mask_index):
            self.host_reads.append(name)
        cpu_tensors = [leaf for leaf in tensors if leaf.ndim and not is_on_other_device(leaf)]
        if name in ("__getitem__", "__setitem__") and is_on_other_device(args[0]):
            # Values that fill a slice are copied. Those for tensor indices are not.
            has_tensor_index = any(isinstance(leaf, Tensor) for leaf in tree_leaves(args[1]))
            cpu_tensors = [
                leaf for leaf in cpu_tensors if has_tensor_index and leaf is args[-1] and name == "__setitem__"
            ]
        if uses_other_device and cpu_tensors and name not in _CROSS_DEVICE_FUNCTIONS:
            raise RuntimeError(f"{name} was given tensors on two devices.")

        result = function(*args, **kwargs or {})
        devices = [leaf for leaf in leaves if isinstance(leaf, torch.device | str) and str(leaf).startswith("cpu")]
        if devices or name == "cpu":
            is_moved, uses_other_device = uses_other_device != (OTHER in devices), OTHER in devices
            result = result.clone() if is_moved and isinstance(result, Tensor) else result
        for leaf in result if isinstance(result, tuple | list) else [result]:
            if isinstance(leaf, Tensor) and name != "copy_":
                leaf.untyped_storage().is_on_other_device = uses_other_device
        return result


@pytest.fixture
def second_device(monkeypatch):
    for module in ("runtime.devices", "workflows.mask_inputs"):
        monkeypatch.setattr(f"nnunet_mlm.{module}.select_device", lambda _: OTHER)
    monkeypatch.setattr("nnunet_mlm.data.image_cache.get_cache_budget", lambda _: 2**20)  # For some of the images.
    with SecondDevice() as mode:
        yield mode


def test_the_simulated_device_rejects_mixed_devices(second_device):
    layer, cpu_tensor = torch.nn.Linear(2, 2).to(OTHER), torch.ones(2)
    assert layer(cpu_tensor.to(layer.weight.device)).detach().cpu().numpy().shape == (2,)
    with pytest.raises(RuntimeError, match="two devices"):
        layer(cpu_tensor)
    with pytest.raises(TypeError, match="NumPy"):
        cpu_tensor.to(OTHER).sum(0, keepdim=True).numpy()


@pytest.mark.parametrize("recipe", ["paper", "default"])
def test_every_tensor_is_on_the_right_device(phantom_assets, tmp_path, recipe, second_device, monkeypatch):
    if recipe == "paper":
        pretrained, options = phantom_assets.paper_prior, {"recipe": recipe, "steps": 4}
        # As when a GPU has too little memory for a scan's accumulation buffer.
        monkeypatch.setattr("nnunet_mlm.nnunet.sliding_window.select_buffer_device", lambda *_: CPU)
    else:
        pretrained, options = phantom_assets.prior, {"source_data": phantom_assets.ct, "steps": 6}
    prior = nnunet_mlm.train_prior(phantom_assets.ct, tmp_path / "prior", start_from=pretrained, steps=2)
    images = copy_first_scan(phantom_assets.ct, tmp_path / "scan")
    out = adapt(phantom_assets, tmp_path / "out", images=images, prior=prior, **options)
    nnunet_mlm.refine(out / "predictions", prior=prior, out=tmp_path / "refined")
    assert read_voxels(tmp_path / "refined" / "ct_00.nii.gz").any()
    nnunet_mlm.predict(model=out / "model", images=images, out=tmp_path / "predicted")
    assert read_voxels(tmp_path / "predicted" / "ct_00.nii.gz").any()


def test_only_a_step_that_labels_cases_waits_for_the_device(phantom_assets, second_device):
    method = create_method(phantom_assets, "default", OTHER, first_views=(), rounds=1)
    method.run_step(0)
    assert second_device.host_reads
    second_device.host_reads.clear()
    for step in range(1, 8):
        method.run_step(step)
    assert second_device.host_reads == []


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_a_step_does_not_synchronize_with_a_gpu(phantom_assets, request):
    method = create_method(phantom_assets, "default", "cuda", first_views=(), rounds=1)
    method.run_step(0)
    request.addfinalizer(lambda: torch.cuda.set_sync_debug_mode("default"))
    torch.cuda.set_sync_debug_mode("error")
    assert all(method.run_step(step)["loss"].is_cuda for step in range(1, 8))
