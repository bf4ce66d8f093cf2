"""Clocks for the device and for the host."""

import gc
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from benchmarks.support.crew import alone

Thunk = Callable[[], object]

ROTATION_BYTES = 400e6  # Several times any L2 cache.
_CALLS_PER_REPLAY = 24


def capture(thunks: Sequence[Thunk]) -> Callable[[], float]:
    """A function that replays the thunks in turn as a CUDA graph, and gives µs a call."""
    thunks[0]()
    rounds = max(_CALLS_PER_REPLAY // len(thunks), 1)
    graph, results = torch.cuda.CUDAGraph(), [None] * len(thunks)
    with torch.cuda.graph(graph):
        for _ in range(rounds):
            for place, thunk in enumerate(thunks):
                results[place] = thunk()  # Kept, so that the outputs rotate too.

    def replay() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1e3 / (rounds * len(thunks))

    return replay


def device_time(thunks: Sequence[Thunk]) -> float:
    replay = capture(thunks)
    with alone():
        return statistics.median(replay() for _ in range(7))


@alone()  # Before the profiler starts, which would also see the wait for an idle GPU.
def launches(thunk: Thunk) -> list[tuple[str, float]]:
    """The name and µs of each kernel and copy that a call runs, in their order."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        wall_time(thunk)
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return [
        (event.name(), event.duration_ns() / 1e3)
        for event in events
        if event.device_type() == torch.autograd.DeviceType.CUDA and not event.is_user_annotation()
    ]


def kernel_times(thunks: Sequence[Thunk]) -> dict[str, float]:
    """µs for a launch of each kernel in `device_time`'s replay, in the order in which they run."""
    times = defaultdict(list)
    for name, us in launches(capture(thunks)):
        times[name].append(us)
    # A replay also seeds its generator, with a launch or two.
    return {name: statistics.median(own) for name, own in times.items() if len(own) > 4}


def copy_time(moved: int) -> float:
    """µs to move that many bytes, half read and half written, by the faster of two plain copies."""
    sources = [torch.randn(moved // 8, device="cuda") for _ in range(rotations(moved))]
    return min(
        device_time([source.clone for source in sources]),
        device_time([source.neg for source in sources]),
    )


def rotations(moved: int) -> int:
    return min(max(int(ROTATION_BYTES // moved) + 1, 2), 48)


@alone()
def host_times(thunks: dict[str, Thunk], calls: int = 20) -> dict[str, float]:
    """µs that each call keeps the host busy: the best of interleaved batches, as hosts are noisy.

    A batch is too short to fill the launch queue.
    """
    best = dict.fromkeys(thunks, float("inf"))
    for _ in range(9):
        for name, thunk in thunks.items():
            torch.cuda.synchronize()
            for _ in range(3):
                thunk()
            start = time.perf_counter()
            for _ in range(calls):
                thunk()
            best[name] = min(best[name], (time.perf_counter() - start) * 1e6 / calls)
    return best


def wall_time(thunk: Thunk) -> float:
    """Seconds until the call's work on the device is done."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    thunk()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def reserved_bytes() -> int:
    """Without what the allocator only keeps for later."""
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()


class Turns(NamedTuple):
    ms: float
    peak_bytes: int


def in_turns(thunks: dict[str, Thunk], rounds: int) -> dict[str, Turns]:
    """Each one's median time on the wall clock, and its peak of memory beyond what stays."""
    times: dict[str, list[float]] = {name: [] for name in thunks}
    peaks = {}
    gc.collect()  # Building models makes a full collection due, which takes as long as a step.
    with alone():
        for _ in range(rounds):
            for name, thunk in thunks.items():
                torch.cuda.reset_peak_memory_stats()
                times[name].append(wall_time(thunk))
                peaks[name] = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    return {name: Turns(1e3 * statistics.median(times[name]), peaks[name]) for name in thunks}


def first_extras(thunks: dict[str, Thunk], names: Sequence[str]) -> dict[str, float]:
    """Seconds by which each one's first two calls exceed twice its third, once stock has run."""
    thunks["stock"]()
    times = {name: [wall_time(thunks[name]) for _ in range(3)] for name in names if name in thunks}
    return {name: first + second - 2 * third for name, (first, second, third) in times.items()}
