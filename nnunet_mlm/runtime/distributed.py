"""Collective operations for distributed training. Each also works without a process group."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from datetime import timedelta
from functools import cache
from typing import Any

import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

from nnunet_mlm.errors import InputError
from nnunet_mlm.runtime.progress import track_progress

_LONG_TIMEOUT = timedelta(days=1)


def get_world_size() -> int:
    """Return the number of ranks, or 1 without a process group."""
    return distributed.get_world_size() if distributed.is_available() and distributed.is_initialized() else 1


def get_rank() -> int:
    """Return this process's rank, or 0 without a process group."""
    return distributed.get_rank() if get_world_size() > 1 else 0


@contextmanager
def join_torchrun(device: torch.device) -> Iterator[None]:
    """Initialize the process group for the duration of the context, if `torchrun` launched this process."""
    with ExitStack() as stack:
        if distributed.is_available() and distributed.is_torchelastic_launched():
            if device.index is not None:
                raise InputError(f"Under torchrun each rank has its own GPU. Give --device cuda, and not {device}.")
            if device.type == "cuda":
                torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
            distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
            stack.callback(distributed.destroy_process_group)
            stack.callback(_get_long_timeout_group.cache_clear)
        yield


@cache
def _get_long_timeout_group() -> Any:
    # NCCL times out after ten minutes, and would transfer full label maps through GPU memory.
    return distributed.new_group(backend="gloo", timeout=_LONG_TIMEOUT)


def gather_objects[Item](value: Item) -> list[Item]:
    """Return every rank's `value`, in rank order. Blocks until all ranks have called it."""
    values = [value] * get_world_size()
    if get_world_size() > 1:
        distributed.all_gather_object(values, value, _get_long_timeout_group())
    return values


def iterate_shard[Item](items: Sequence[Item], title: str) -> Iterator[Item]:
    """Yield this rank's shard of `items`. Rank 0 reports its progress under `title`."""
    shard = items[get_rank() :: get_world_size()]
    yield from shard if get_rank() else track_progress(shard, title)


def map_across_ranks[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], title: str
) -> list[Result]:
    """Apply `function` to this rank's shard of `items`, and return all ranks' results in the order of `items`."""
    shard_results = gather_objects([function(item) for item in iterate_shard(items, title)])
    return [shard_results[index % get_world_size()][index // get_world_size()] for index in range(len(items))]


def run_on_rank_zero[Result](function: Callable[[], Result]) -> Result:
    """Call `function` on rank 0. Every rank returns its result or raises its `InputError`."""
    try:
        result: Any = None if get_rank() else function()
    except InputError as error:
        result = error
    result = gather_objects(result)[0]
    if isinstance(result, InputError):
        raise result
    return result


@contextmanager
def enter_on_rank_zero[Result](manager: AbstractContextManager[Result]) -> Iterator[Result]:
    """Enter `manager` on rank 0, and exit it once all ranks have finished the block."""
    with ExitStack() as stack:
        yield run_on_rank_zero(lambda: stack.enter_context(manager))
        gather_objects(None)
        run_on_rank_zero(stack.close)


def get_sample_indices(step: int, batch_size: int) -> range:
    """Return the run-wide indices of this rank's samples at `step`.

    As in nnU-Net, the ranks split one batch of `batch_size`. Each gets at least one sample.
    """
    rank_batch_size = -(-batch_size // get_world_size())
    start = (step * get_world_size() + get_rank()) * rank_batch_size
    return range(start, start + rank_batch_size)


def wrap_ddp(network: nn.Module) -> nn.Module:
    """Wrap `network` in `DistributedDataParallel` if there are several ranks."""
    if get_world_size() == 1:
        return network
    # The deep supervision heads get no gradient.
    return DistributedDataParallel(network, find_unused_parameters=True, broadcast_buffers=False)


def average_batch_norm_statistics(network: nn.Module) -> None:
    """Average the running statistics of batch normalization across ranks, in place.

    DDP would synchronize them only before the next step, after the EMA teacher has been updated from them.
    """
    for name, buffer in network.named_buffers() if get_world_size() > 1 else ():
        if name.endswith(("running_mean", "running_var")):
            distributed.all_reduce(buffer.div_(get_world_size()))
