"""A replay beside other code: monkeypatches, other threads, other graphs, and freed weights."""

import copy
import gc
import itertools
import threading
import weakref

import accelerate
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ditfuse.models.denoisers import flux2
from ditfuse.patching.forwards import GRAPHS
from ditfuse.patching.patcher import patch, unpatch
from ditfuse.patching.replay import code, gpu, unit
from ditfuse.patching.reporting import report
from ditfuse.samples.linears import as_float8, block_linears
from tests.patching.replay.pair import Pair
from tests.support.bits import assert_same_bits
from tests.support.cuda_autocast import with_cudas_lists
from tests.support.interrupts import is_interrupted


def test_a_config_that_is_edited_in_place(device):
    pair = Pair(device, "sdxl")
    assert pair.steps(3) == 1
    before = pair.stock(**pair.inputs)[0]
    pair.change(lambda model: setattr(model.config, "center_input_sample", True))
    assert not torch.equal(pair.stock(**pair.inputs)[0], before)
    assert pair.steps(4) == 1


@pytest.fixture
def cudas_lists(monkeypatch):
    """Their model is Python, which would rule a replay out."""
    monkeypatch.setattr(code, "_HELPERS", code._HELPERS | {"tests"})
    with with_cudas_lists():
        yield


@pytest.mark.usefixtures("cudas_lists")
def test_each_autocast_has_its_own_graph_which_casts_the_present_weights(pair):
    pair.change(lambda model: model.proj_out.float())
    for dtype in (torch.bfloat16, torch.float16):
        with torch.autocast(pair.device, dtype):
            assert pair.steps(3) == 1
        pair.change(lambda model: model.proj_out.weight.data.neg_())
        with torch.autocast(pair.device, dtype):
            assert pair.steps(1) == 1


@pytest.mark.usefixtures("cudas_lists")
@pytest.mark.parametrize("order", ["before", "after"])
def test_a_model_that_accelerate_has_prepared(pair, order, monkeypatch):
    monkeypatch.setattr(accelerate.state.AcceleratorState, "_shared_state", {})
    if order == "before":
        unpatch(pair.twin)
    pair.change(accelerate.Accelerator(mixed_precision="bf16").prepare)
    patch(pair.twin, graphs=True)
    assert (pair.steps(3), pair.reason()) == (1, "")


REPLACED = {
    "attention": (F, "scaled_dot_product_attention"),
    "a function of torch": (torch, "cat"),
    "a method of tensors": (torch.Tensor, "flatten"),
    "a function of the model's file": (flux2.stock, "dispatch_attention_fn"),
}


@pytest.mark.parametrize("name", REPLACED)
def test_a_function_that_is_replaced_after_the_capture(pair, monkeypatch, name):
    assert pair.steps(3) == 1
    usual, calls = getattr(*REPLACED[name]), []
    with monkeypatch.context() as replaced:
        replaced.setattr(*REPLACED[name], lambda *a, **k: calls.append(1) or usual(*a, **k))
        pair.twin(**pair.inputs)
        assert calls and pair.steps(4) == 0
    assert f"{__name__}.<lambda>, which is not a known library's" in pair.reason()
    assert pair.steps(6) > 0


def test_a_function_with_state_that_was_there_before_the_capture(pair, monkeypatch):
    usual, outputs = flux2.stock.dispatch_attention_fn, []
    for model in (pair.stock, pair.twin):
        count = itertools.count(1)
        changing = lambda *a, count=count, **k: usual(*a, **k) / next(count)  # noqa: E731
        monkeypatch.setattr(flux2.stock, "dispatch_attention_fn", changing)
        outputs.append([model(**pair.inputs)[0] for _ in range(5)])
    assert_same_bits(*outputs)
    assert "not a known library's" in pair.reason()


def test_another_implementation_of_flash_attention_has_its_own_graph(pair, monkeypatch):
    assert pair.steps(3) == 1
    monkeypatch.setattr(torch.nn.attention._registry, "_FLASH_ATTENTION_ACTIVE", ("FA4", None))
    assert pair.steps(3) == 1


def test_a_capture_that_failed_is_tried_again_later(pair, monkeypatch):
    monkeypatch.setattr(unit, "MOST_PATIENCE", 3)
    with monkeypatch.context() as colliding:
        colliding.setattr(unit.Recording, "run", lambda *call: 1 / 0)
        assert pair.steps(2) == 0 and "its capture failed" in pair.reason()
    assert pair.steps(6) == 2


FREEING = {
    "new data": lambda m: m.to(torch.float32),
    "assigned weights": lambda m: m.load_state_dict(copy.deepcopy(m.state_dict()), assign=True),
    "a new module": lambda m: setattr(m, "proj_out", nn.Identity()),
}


@pytest.mark.parametrize("how", FREEING)
def test_old_weights_and_the_graphs_are_freed_when_stock_frees_them(pair, how):
    assert pair.steps(3) == 1
    storage = weakref.ref(pair.twin.proj_out.weight.untyped_storage())
    (recording,) = map(weakref.ref, vars(pair.twin)[GRAPHS].whole.recordings.values())
    gc.disable()
    try:
        FREEING[how](pair.twin)
        assert (storage(), recording()) == (None, None)
    finally:
        gc.enable()


@pytest.mark.gpu
def test_an_fp8_model_that_moves_to_the_cpu_leaves_nothing_on_the_gpu(pair):
    def held():
        gc.collect(), torch.cuda.empty_cache()
        return torch.cuda.memory_allocated(), torch.cuda.memory_reserved()

    pair.change(lambda model: as_float8(model, block_linears(model), per_row=True))
    after = []
    for _ in range(2):  # The first capture of a process makes cuBLAS's workspace.
        assert pair.steps(6) > 0
        pool = next(iter(vars(pair.twin)[GRAPHS].whole.recordings.values())).graph.pool
        weights = sum(w.qdata.nbytes for w in pair.twin.parameters() if hasattr(w, "qdata"))
        before = held()
        pair.twin.to("cpu")
        after.append(held())
        assert before[0] - after[-1][0] > weights
        assert [s for s in torch.cuda.memory_snapshot() if s["segment_pool_id"] == pool] == []
        pair.twin.to("cuda")
    assert after[1][0] <= after[0][0]


@pytest.mark.gpu
@pytest.mark.parametrize("event", ["cleared", "reduce-overhead", "another graph dies"])
def test_cublas_workspace_outlives_whatever_drops_it(device, event):
    """Products with a long sum and few results are split, and use the workspace."""
    own = gpu.gpu_of(torch.device("cuda", torch.cuda.current_device()))
    x, w = torch.randn(2, 16, 65536, device=device, dtype=torch.bfloat16)
    due, graph = F.linear(x, w), own.capture(lambda: F.linear(x, w), event)
    if event == "reduce-overhead":
        compiled = torch.compile(torch.sin, mode="reduce-overhead")
        [compiled(x) for _ in range(3)]
    elif event == "cleared":
        torch._C._cuda_clearCublasWorkspaces()
    else:
        own.capture(lambda: F.linear(x, w), "another")
    gc.collect(), torch.cuda.empty_cache()
    bystanders = [torch.full((2**23,), 7.0, device=device) for _ in range(8)]
    graph.replay()
    assert_same_bits(graph.results, due)
    assert all((bystander == 7).all() for bystander in bystanders)


@pytest.mark.gpu
def test_ctrl_c_at_any_line_of_a_capture_leaves_the_thread_on_its_stream(monkeypatch):
    x, before = torch.zeros(8, device="cuda"), torch.cuda.current_stream()
    own = gpu.Gpu(x.device)
    monkeypatch.setattr(own, "_make_workspaces", lambda: None)
    assert own.stream != before
    for line in itertools.count():
        interrupted = is_interrupted(lambda: own.capture(x.neg, object()), gpu.__file__, line)
        assert torch.cuda.current_stream() == before, line
        if not interrupted:
            break
    assert line > 8


@pytest.mark.gpu
def test_nobody_else_is_given_the_capturing_stream():
    own = gpu.gpu_of(torch.device("cuda", torch.cuda.current_device())).stream
    others = {torch.cuda.Stream(priority=-(n % 4)).cuda_stream for n in range(512)}
    assert len(others) >= 32 and own.cuda_stream not in others


def during_each_capture(monkeypatch, work):
    """Has another thread do the work in the middle of a capture, and lists what came of it."""
    outcomes, capture = [], gpu.Gpu.capture

    def attempt():
        try:
            outcomes.append(work())
        except RuntimeError as error:
            outcomes.append(error)

    def interrupted(self, step, kind):
        def both():
            results = step()
            (thread := threading.Thread(target=attempt)).start(), thread.join()
            return results

        return capture(self, both, kind)

    monkeypatch.setattr(gpu.Gpu, "capture", interrupted)
    return outcomes


@pytest.mark.gpu
def test_another_thread_draws_and_frees_memory_during_a_capture(pair, monkeypatch):
    def work():
        torch.manual_seed(5)
        noise = torch.randn(2**23, device="cuda")[:8].cpu()
        torch.cuda.empty_cache()
        return noise

    outcomes = during_each_capture(monkeypatch, work)
    assert pair.steps(4) == 2
    assert_same_bits(outcomes, [work()])


@pytest.mark.gpu
def test_a_thread_that_draws_all_the_time_does_not_keep_steps_from_being_replayed(pair):
    done, drawn = threading.Event(), []

    def draw():
        while not done.wait(0.001):
            drawn.append(tuple(torch.randn(4, device="cuda").tolist()))

    (thread := threading.Thread(target=draw)).start()
    try:
        assert pair.steps(4) == 2 and thread.is_alive()
    finally:
        done.set(), thread.join()
    assert len(set(drawn)) == len(drawn) > 0


@pytest.mark.gpu
def test_a_wait_for_the_whole_device_in_another_thread_leaves_our_call_right(pair, monkeypatch):
    outcomes = during_each_capture(monkeypatch, torch.cuda.synchronize)
    replayed = pair.steps(4)
    assert outcomes and (replayed == 2 or "its capture failed" in str(report(pair.twin).unreplayed))
    assert report(pair.twin).fused > 0
