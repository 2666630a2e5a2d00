"""Distribute one job over the ranks of a `torch.distributed` process group."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from typing import NamedTuple, TypeAlias, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")
ProcessGroup: TypeAlias = "dist.ProcessGroup"
_GATHER_TIMEOUT = timedelta(days=14)


class RankInfo(NamedTuple):
    """One process's rank, and the number of processes in its group."""

    rank: int
    world_size: int


SINGLE_PROCESS = RankInfo(0, world_size=1)


def get_rank_info(process_group: "ProcessGroup | None") -> RankInfo:
    """Return this process's rank in `process_group`, or `SINGLE_PROCESS` if that is None."""
    if process_group is None:
        return SINGLE_PROCESS
    if not isinstance(process_group, dist.ProcessGroup):
        raise TypeError(
            "`process_group` must be a process group that this rank belongs to, such as "
            f"`torch.distributed.group.WORLD`, but is {process_group!r}."
        )
    return RankInfo(dist.get_rank(process_group), dist.get_world_size(process_group))


def run_and_all_gather(
    compute_shard: Callable[[RankInfo], T], process_group: "ProcessGroup | None"
) -> list[T]:
    """Run `compute_shard` on every rank, and return all results, which must be on the CPU.

    A rank that fails still takes part in the gather, so that no other rank hangs. Without a
    `process_group`, no collective operation runs.
    """
    rank_info = get_rank_info(process_group)
    if process_group is None:
        return [compute_shard(rank_info)]
    _wait_at_barrier(process_group, rank_info, timeout=None)
    try:
        result = compute_shard(rank_info)
    except Exception as error:
        _gather_objects((None, repr(error)), process_group, rank_info)
        raise
    gathered = _gather_objects((result, None), process_group, rank_info)
    for rank, (_, failure) in enumerate(gathered):
        if failure:
            raise RuntimeError(f"Rank {rank} of `process_group` failed with {failure}")
    return [result for result, _ in gathered]


def _gather_objects(value: T, process_group: "ProcessGroup", rank_info: RankInfo) -> list[T]:
    # Ranks can finish hours apart, and a collective call times out after minutes. So wait first.
    _wait_at_barrier(process_group, rank_info, _GATHER_TIMEOUT)
    gathered = [value] * rank_info.world_size
    with _select_cuda_device(process_group):
        dist.all_gather_object(gathered, value, process_group)
    return gathered


def _wait_at_barrier(
    process_group: "ProcessGroup", rank_info: RankInfo, timeout: timedelta | None
) -> None:
    """Wait for all ranks through the group's store. A `timeout` of None uses the store's own."""
    store = process_group.get_group_store()
    barrier_id = store.add(f"torch_bocsor/barrier_count/{rank_info.rank}", 1)
    keys = [f"torch_bocsor/barrier/{barrier_id}/{rank}" for rank in range(rank_info.world_size)]
    store.set(keys[rank_info.rank], "")
    if timeout is None:
        store.wait(keys)
    else:
        store.wait(keys, timeout)


def _select_cuda_device(process_group: "ProcessGroup") -> AbstractContextManager[object]:
    """Make the GPU with the most allocated memory current, unless the user has selected one.

    NCCL sends from the current device, which defaults to device 0 on every rank.
    """
    if "nccl" not in dist.get_backend(process_group) or torch.cuda.current_device() != 0:
        return nullcontext()
    return torch.cuda.device(max(range(torch.cuda.device_count()), key=torch.cuda.memory_allocated))
