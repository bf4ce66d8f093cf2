"""What a server does between requests: other shapes, adapters, scales and caches."""

import copy
import functools
import pickle
import threading
import weakref

import pytest
import torch
from diffusers.models.transformers.transformer_flux2 import Flux2KVCache
from peft.utils.hotswap import prepare_model_for_compiled_hotswap

from benchmarks.support import traffic_case
from benchmarks.support.pipelines import PIPELINES, draw
from benchmarks.support.traffic_case import TrafficCase
from ditfuse.patching.forwards import GRAPHS
from ditfuse.patching.patcher import patch
from ditfuse.patching.replay import gpu, unit
from ditfuse.patching.reporting import report
from ditfuse.samples.denoisers import SAMPLES
from ditfuse.samples.text_encoders import TEXT_ENCODERS
from tests.models.rig import tensors_of
from tests.patching.replay.pair import Pair
from tests.patching.replay.test_graphs import add_lora
from tests.support.bits import assert_same_bits


@pytest.fixture
def captures(monkeypatch):
    """A weak reference to each recording."""
    made = []

    class Counted(unit.Recording):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            made.append(weakref.ref(self))

    monkeypatch.setattr(unit, "Recording", Counted)
    return made


def test_selecting_adapters_keeps_a_graph_for_each_selection(pair, captures):
    for name, rank in zip("abc", (2, 4, 8)):
        pair.change(lambda model, name=name, rank=rank: add_lora(model, name, rank))

    def select(names, weight, model):
        model.enable_adapters() if names else model.disable_adapters()
        if names:
            model.set_adapters([*names], [weight, -1.0][: len(names)])

    replayed = []
    for weight in (0.3, 0.6, 1.0):
        for names in ("a", "b", "ca", ""):
            pair.change(functools.partial(select, names, weight))
            replayed.append(pair.steps(3))
    assert replayed[4:] == [3] * 8 and len(captures) == 4


@pytest.mark.parametrize("name", ["flux2", "qwen-image"])
@pytest.mark.parametrize("adapter", [torch.bfloat16, torch.float32])
def test_a_scale_for_each_request_needs_no_capture(device, name, adapter, captures):
    def load(model):
        add_lora(model), add_lora(model, "second", 4)
        model.set_adapters(["default", "second"], [0.7, 1.1])
        for key, weight in model.named_parameters():
            weight.data = weight.data.to(adapter if "lora" in key else weight.dtype)

    pair = Pair(device, name)
    pair.change(load)
    keyword = "joint_attention_kwargs" if name == "flux2" else "attention_kwargs"
    counts = [pair.steps(3, **{keyword: {"scale": s}}) for s in (0.3, 0.77, 1.0, 0.0, 1.9)]
    assert counts == [1, 3, 3, 3, 3] and len(captures) == 1
    got, due = (
        [m.scaling for m in model.modules() if hasattr(m, "lora_A")]
        for model in (pair.twin, pair.stock)
    )
    assert got == due != []


def test_a_scaling_that_pytorchs_code_holds_is_part_of_the_key(pair):
    pair.change(lambda model: add_lora(model, use_dora=True))
    counts = []
    for weight in (0.5, 0.25, 0.5):
        pair.change(lambda model, weight=weight: model.set_adapters("default", weight))
        counts.append(pair.steps(3))
    assert counts == [1, 1, 3]


def test_a_hot_swaps_scalings_are_read_from_their_tensors(pair, captures):
    pair.change(add_lora), pair.change(prepare_model_for_compiled_hotswap)
    assert pair.steps(3) == 1
    pair.change(lambda m: m.transformer_blocks[0].attn.to_q.scaling["default"].fill_(0.37))
    assert pair.steps(2) == 2 and len(captures) == 1


def test_an_adapter_that_is_loaded_but_not_selected(pair):
    pair.change(add_lora)
    assert pair.steps(3) == 1
    pair.change(lambda model: (add_lora(model, "spare"), model.set_adapters("default")))
    assert pair.steps(4) == 1


def test_a_full_table_changes_only_for_a_key_in_far_more_demand(pair, captures, monkeypatch):
    monkeypatch.setattr(unit, "MOST_PATIENCE", 8)
    patch(pair.twin, graphs=True, max_graphs=2)
    assert [pair.steps(4, **pair.sized(height)) for height in (2, 3, 4, 5, 2)] == [2, 2, 0, 0, 4]
    assert len(captures) == 2 and "keep changing" in pair.reason()
    assert pair.steps(7, **pair.sized(5)) == 2
    assert [own() is not None for own in captures] == [True, False, True]
    patch(pair.twin, graphs=True, max_graphs=1)
    assert [own() is not None for own in captures] == [False, False, True]


def test_old_demand_fades(pair, monkeypatch):
    monkeypatch.setattr(unit, "MOST_PATIENCE", 2)
    monkeypatch.setattr(unit, "MEMORY", 8)
    patch(pair.twin, graphs=True, max_graphs=1)
    assert pair.steps(16, **pair.sized(2)) == 14
    assert pair.steps(16, **pair.sized(3)) > 0


def test_frozen_graphs_are_replayed_and_nothing_is_captured(pair, captures):
    assert pair.steps(2) == 0
    patch(pair.twin, graphs="frozen")
    assert [pair.steps(2), pair.steps(4, **pair.sized(5))] == [2, 0]
    assert len(captures) == 1 and "frozen" in pair.reason()
    pair.change(lambda model: setattr(model.norm_out.norm, "eps", 0.5))
    assert pair.steps(4) == 0 and len(captures) == 1
    patch(pair.twin, graphs=True)
    assert pair.steps(4) > 0


def test_a_pickle_keeps_the_options(pair):
    patch(pair.twin, graphs="frozen", max_graphs=5)
    for other in (pickle.loads(pickle.dumps(pair.twin)), copy.deepcopy(pair.twin)):
        assert (vars(other)[GRAPHS].most, vars(other)[GRAPHS].frozen) == (5, True)


@pytest.mark.parametrize(
    "options", [{"graphs": "freeze"}, {"max_graphs": 0}, {"max_graphs": 2.5}], ids=str
)
def test_bad_options_raise_before_anything_is_patched(pair, options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} is"):
        patch(pair.stock, **options)
    assert report(pair.stock).unpatched


def test_one_gpus_capture_does_not_hold_up_another(pair, monkeypatch):
    """Two `Gpu`s of one device stand for two devices."""
    other, own = Pair(pair.device, "sd3"), gpu.gpu_of(next(pair.twin.parameters()).device)
    assert other.steps(3) == 1
    busy = type(own)(own.device)
    holding, done = threading.Event(), threading.Event()

    def capturing():
        with busy.lock, busy.syncs():
            holding.set(), done.wait(60)

    (thread := threading.Thread(target=capturing)).start()
    try:
        assert holding.wait(60) and (other.steps(1), pair.steps(3)) == (1, 1) and thread.is_alive()
    finally:
        done.set(), thread.join()


def test_kleins_cache_of_keys_and_values(device):
    from diffusers.models.transformers import transformer_flux2 as stock

    def use_cache(model):
        model.transformer_blocks[0].attn.set_processor(stock.Flux2KVAttnProcessor())
        model.single_transformer_blocks[0].attn.set_processor(
            stock.Flux2KVParallelSelfAttnProcessor()
        )

    pair = Pair(device)
    pair.change(use_cache)
    for _ in range(4):
        inputs = pair.inputs | {"hidden_states": torch.randn_like(pair.inputs["hidden_states"])}
        outputs = []
        for model in (pair.twin, pair.stock):
            first, cache = model(**inputs, kv_cache_mode="extract", num_ref_tokens=4)
            assert type(cache) is Flux2KVCache
            later = [model(**inputs, kv_cache_mode="cached", kv_cache=cache) for _ in range(2)]
            outputs.append([first, later, cache.get_double(0).get()])
        assert_same_bits(*outputs)
    assert (report(pair.twin).replayed, report(pair.twin).unreplayed) == (2 + 6, {})


@pytest.mark.parametrize("name", ["qwen3", "qwen3-vl"])
def test_a_text_encoder_that_returns_its_cache(device, name):
    sample = TEXT_ENCODERS[name].small()
    stock = sample.model(torch.bfloat16, device)
    twin, results = patch(copy.deepcopy(stock), graphs=True), []
    for length in (9, 12, 5, 7):
        inputs = sample.inputs(16, device) | {"output_hidden_states": True, "use_cache": True}
        inputs["input_ids"] = inputs["input_ids"].roll(length)
        inputs["attention_mask"] = (torch.arange(16, device=device) < length)[None]
        results.append([model(**inputs) for model in (twin, stock)])
    for pair in results:
        caches = [next(own for own in y.values() if hasattr(own, "layers")) for y in pair]
        assert_same_bits(
            *(
                [tensors_of(dict(y)), [(own.keys, own.values) for own in cache.layers]]
                for y, cache in zip(pair, caches)
            )
        )
        assert caches[0].get_seq_length() == 16
    assert (report(twin).replayed, report(twin).unreplayed) == (2, {})


@pytest.mark.long
@pytest.mark.parametrize("name", ["Krea 2", "Qwen-Image 2.1"])
def test_a_pipeline_as_it_calls_its_parts_by_default(device, name):
    pytest.importorskip("diffusers", minversion="0.43")
    pipeline = PIPELINES[name](device, small=True)
    due = draw(name, pipeline, 64)[0].tobytes()
    patch(pipeline, graphs=True)
    assert [draw(name, pipeline, 64)[0].tobytes() for _ in range(3)] == [due] * 3
    counts = report(pipeline.transformer)
    print(report(pipeline))
    assert counts.replayed + counts.replayed_blocks > 0
    assert report(pipeline.text_encoder).replayed or name != "Krea 2"


@pytest.mark.parametrize(
    ("stream", "loras", "warm_up"),
    [("shapes", 0, 24), ("loras_in_turn", 3, 3), ("scales", 1, 1)],
)
@pytest.mark.long
def test_the_benchmarks_streams_are_replayed_once_warm(device, stream, loras, warm_up):
    sample, requests = SAMPLES["flux2"].small(), getattr(traffic_case, stream)
    case = TrafficCase("", sample, requests, loras, 3, warm_up, 6, torch.float32, device)
    found, _ = case.play(lambda call: call() or 1.0)
    assert found["replayed"] == 1
    assert all(own["same_bits"] for own in found["contenders"].values())
