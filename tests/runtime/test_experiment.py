import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from ditfuse.runtime import experiment, memory, settings
from ditfuse.runtime.experiment import CAPTURING, NO_MEMORY, Experiment, Postponed
from tests.support.memory import memory_cap
from tests.support.switches import matmul, switched

CPU = torch.device("cpu")


def counted(work=lambda: None):
    runs = []

    def run(device, question):
        runs.append(question), work()
        return len(runs)

    return Experiment(run, settings.products), runs


def test_a_verdict_holds_for_one_device_question_and_setting():
    trial, _ = counted()
    assert [trial(CPU, 0), trial(CPU, 0), trial(CPU, 1)] == [1, 1, 2]
    assert trial.known(torch.device("cuda", 0), 0) is None
    with switched(matmul, "allow_fp16_accumulation"):
        assert trial(CPU, 0) == 3
    assert trial(CPU, 0) == 1


def test_it_keeps_only_so_many(monkeypatch):
    monkeypatch.setattr(experiment, "MOST_VERDICTS", 3)
    trial, _ = counted()
    assert [trial(CPU, question) for question in (0, 1, 2, 3, 3, 0)] == [1, 2, 3, 4, 4, 5]
    assert len(trial.verdicts) == 3


def test_threads_that_ask_at_once_run_it_once():
    (trial, runs), start = counted(lambda: time.sleep(0.05)), threading.Barrier(4)
    with ThreadPoolExecutor(4) as pool:
        verdicts = list(pool.map(lambda _: (start.wait(), trial(CPU, 0))[1], range(4)))
    assert (verdicts, runs) == ([1] * 4, [0])


def test_a_capture_gets_what_is_known_and_runs_nothing(monkeypatch):
    trial, runs = counted()
    trial(CPU, 0)
    monkeypatch.setattr(experiment, "is_capturing", lambda device: True)
    assert trial(CPU, 0) == 1
    with pytest.raises(Postponed, match=CAPTURING):
        trial(CPU, 1)
    assert runs == [0]


@pytest.mark.parametrize("error", [None, RuntimeError("no engine"), torch.OutOfMemoryError()])
def test_no_verdict_is_kept_from_a_shortage_even_if_it_was_swallowed(monkeypatch, error):
    def short_at_first():
        if len(runs) == 1:
            monkeypatch.setattr(memory, "shortages", lambda device: 1)
            if error:
                raise error

    trial, runs = counted(short_at_first)
    with pytest.raises(Postponed, match=NO_MEMORY):
        trial(CPU, 0)
    assert [trial(CPU, 0), trial(CPU, 0)] == [2, 2]


def test_nor_if_a_setting_changed_meanwhile():
    trial, _ = counted(lambda: setattr(matmul, "allow_fp16_accumulation", True))
    with (
        switched(matmul, "allow_fp16_accumulation", False),
        pytest.raises(Postponed, match="changed"),
    ):
        trial(CPU, 0)
    assert trial.verdicts == {}


def test_another_error_is_raised():
    with pytest.raises(RuntimeError, match="size"):
        counted(lambda: torch.ones(2) + torch.ones(3))[0](CPU, 0)


def test_it_runs_apart_from_autocast_and_autograd():
    x = torch.ones(2, 2, requires_grad=True)
    with torch.autocast("cpu"):
        y = Experiment(lambda device: x @ x, settings.products)(CPU)
    assert (y.dtype, y.requires_grad) == (torch.float32, False)


@pytest.fixture
def allocator(monkeypatch):
    """It can reserve 10 more bytes and has 20 in its cache, 5 of which a graph keeps."""
    state = mock.Mock(turnover=0, **{"list_pools.return_value": 5})
    monkeypatch.setattr(memory, "_unreserved_and_cached", lambda device: (10, 20))
    monkeypatch.setattr(memory, "_turnover", lambda device: state.turnover)
    monkeypatch.setattr(memory, "_idle_in_pools", state.list_pools)
    memory._idle_in_pools_at.cache_clear()
    return state


@pytest.mark.parametrize(
    ("nbytes", "fits", "lists"),
    [(10, True, False), (25, True, True), (26, False, True), (31, False, False)],
)
def test_pools_are_listed_only_if_they_decide(allocator, nbytes, fits, lists):
    assert (memory.has_room(CPU, nbytes), allocator.list_pools.called) == (fits, lists)


@pytest.mark.parametrize(
    ("most", "found", "lists"), [(8, 8, False), (11, 11, True), (40, 25, True)]
)
def test_room_ends_at_the_most_that_is_needed(allocator, most, found, lists):
    assert (memory.room(CPU, most), allocator.list_pools.called) == (found, lists)


def test_refusals_share_one_list_until_the_reserved_memory_changes(allocator):
    assert not any(memory.has_room(CPU, nbytes) for nbytes in (26, 27, 26))
    assert allocator.list_pools.call_count == 1
    allocator.list_pools.return_value, allocator.turnover = 0, 1
    assert memory.has_room(CPU, 26)


def test_room_is_never_granted_by_an_earlier_list(allocator):
    assert memory.has_room(CPU, 25)
    allocator.list_pools.return_value = 6
    assert not memory.has_room(CPU, 25)


@pytest.mark.gpu
def test_what_a_cuda_graph_keeps_is_no_room_until_it_is_freed():
    device, graph = torch.device("cuda", torch.cuda.current_device()), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        torch.ones(2**29, dtype=torch.uint8, device=device)
    with memory_cap(2**28):
        assert abs(memory.room(device) - 2**28) < 2**22
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(2**29, dtype=torch.uint8, device=device)
        with mock.patch.object(
            torch.cuda, "memory_snapshot", wraps=torch.cuda.memory_snapshot
        ) as listing:
            assert [memory.has_room(device, 2**29) for _ in range(3)] == [False] * 3
        assert listing.call_count == 1
        del graph
        torch.cuda.empty_cache()
        torch.empty(2**29, dtype=torch.uint8, device=device)  # Now it is ordinary cache.
        assert memory.has_room(device, 2**29)


@pytest.mark.gpu
def test_the_allocator_tells_of_shortages_and_of_room_under_a_cap():
    device = torch.device("cuda", torch.cuda.current_device())
    before = memory.shortages(device), memory.ever_allocated(device)
    with memory_cap(2**28):
        assert abs(memory.room(device) - 2**28) < 2**22
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(2**29, device=device)
        torch.empty(2**27, dtype=torch.uint8, device=device)
        assert abs(memory.room(device) - 2**28) < 2**22  # What is only cached is still room.
    assert memory.shortages(device) == before[0] + 1
    assert memory.ever_allocated(device) >= before[1] + 2**27
