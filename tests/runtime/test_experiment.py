import threading
import time
from concurrent.futures import ThreadPoolExecutor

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


@pytest.mark.parametrize(
    ("nbytes", "fits", "lists"), [(10, True, 0), (25, True, 1), (26, False, 1), (31, False, 0)]
)
def test_pools_are_listed_only_if_they_decide(monkeypatch, nbytes, fits, lists):
    listed = []
    monkeypatch.setattr(memory, "_unreserved_and_cached", lambda device: (10, 20))
    monkeypatch.setattr(memory, "_idle_in_pools", lambda device: listed.append(device) or 5)
    assert (memory.has_room(CPU, nbytes), len(listed)) == (fits, lists)


@pytest.mark.gpu
def test_what_a_cuda_graph_keeps_is_no_room():
    device, graph = torch.device("cuda", torch.cuda.current_device()), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        torch.ones(2**29, dtype=torch.uint8, device=device)
    with memory_cap(2**28):
        assert abs(memory.room(device) - 2**28) < 2**22
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(2**29, dtype=torch.uint8, device=device)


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
