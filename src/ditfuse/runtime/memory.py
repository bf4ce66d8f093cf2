"""What PyTorch's allocator knows of a GPU's memory. Other devices never run short."""

import functools
import math
from typing import Any

import torch


def _statistics(device: torch.device) -> Any:
    return torch.cuda.memory_stats_as_nested_dict(device) if device.type == "cuda" else {}


def shortages(device: torch.device) -> int:
    """How often memory has run out. A library may swallow that error, and take another kernel."""
    return _statistics(device).get("num_ooms", 0)


def flushes(device: torch.device) -> int:
    """How often the allocator has had to empty its cache."""
    return _statistics(device).get("num_alloc_retries", 0)


def ever_allocated(device: torch.device) -> int:
    """The sum of all allocations so far, in bytes."""
    statistics = _statistics(device)
    return statistics["allocated_bytes"]["all"]["allocated"] if statistics else 0


def reserved(device: torch.device) -> int:
    """As `torch.cuda.memory_reserved`, which takes five times as long to sort all statistics."""
    statistics = _statistics(device)
    return statistics["reserved_bytes"]["all"]["current"] if statistics else 0


def _idle_in_pools(device: torch.device) -> int:
    """What the statistics count as cache, though a CUDA graph keeps it to itself."""
    if torch.cuda.get_allocator_backend() != "native":  # No other has pools, or a snapshot.
        return 0
    return sum(
        segment["total_size"] - segment["active_size"]
        for segment in torch.cuda.memory_snapshot()
        if segment["device"] == device.index
        and any(segment["segment_pool_id"])
        and (segment["is_expandable"] or not segment["active_size"])
    )


def _unreserved_and_cached(device: torch.device) -> tuple[float, int]:
    if not (statistics := _statistics(device)):
        return math.inf, 0
    reserved, active, scraps = (
        statistics[f"{name}_bytes"]["all"]["current"]
        for name in ("reserved", "active", "inactive_split")
    )
    free, total = torch.cuda.mem_get_info(device)
    cap = torch.cuda.get_per_process_memory_fraction(device) * total
    return min(free, cap - reserved), reserved - active - scraps


def room(device: torch.device, most: float = math.inf) -> float:
    """The bytes that can surely be allocated under the process's cap, up to the `most` needed."""
    unreserved, cached = _unreserved_and_cached(device)
    if cached and unreserved < most:
        unreserved += cached - _idle_in_pools(device)
    return min(unreserved, most)


def _turnover(device: torch.device) -> int:
    """It grows whenever the allocator reserves memory or gives some back."""
    totals = _statistics(device)["reserved_bytes"]["all"]
    return totals["allocated"] + totals["freed"]


@functools.lru_cache(maxsize=1)
def _idle_in_pools_at(device: torch.device, turnover: int) -> int:
    return _idle_in_pools(device)


def has_room(device: torch.device, nbytes: float) -> bool:
    """Listing the pools takes milliseconds, so it does that only if they decide the answer.

    A no is safe, and is asked for again and again, so it may rest on an earlier list.
    """
    unreserved, cached = _unreserved_and_cached(device)
    if not unreserved < nbytes <= unreserved + cached:
        return nbytes <= unreserved
    idle = _idle_in_pools_at(device, _turnover(device))
    return nbytes <= unreserved + cached - idle and nbytes <= room(device)
