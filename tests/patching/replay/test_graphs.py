import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import accelerate
import diffusers
import pytest
import torch
from diffusers.models import attention_dispatch
from peft import LoraConfig
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from ditfuse.models.denoisers import flux2
from ditfuse.patching.forwards import GRAPHS
from ditfuse.patching.patcher import patch, unpatch
from ditfuse.patching.replay import gpu as gpus
from ditfuse.patching.replay import unit
from ditfuse.patching.reporting import report
from ditfuse.runtime.choice import backend
from ditfuse.runtime.step import current_step
from ditfuse.samples.pipeline import klein
from ditfuse.samples.text_encoders import TEXT_ENCODERS
from tests.models.rig import tensors_of
from tests.patching.replay.pair import Pair
from tests.support.bits import assert_same_bits


def attention(model):
    return model.transformer_blocks[0].attn


def add_lora(model, name="default", rank=2, **options):
    config = LoraConfig(r=rank, target_modules=["to_q", "to_v"], init_lora_weights=False, **options)
    model.add_adapter(config, name)


@pytest.mark.parametrize("name", ["flux2", "sd3", "qwen-image", "wan", "z-image"])
def test_from_the_third_step_on_it_replays_and_counts_as_before(device, name, monkeypatch):
    monkeypatch.setattr(
        "ditfuse.runtime.backlog.PATIENCE", 0
    )  # So the first step counts all calls.
    monkeypatch.setattr("ditfuse.models.parts.norms.SMALL", 0)
    pair = Pair(device, name)
    assert pair.steps(1) == 0
    once = report(pair.twin)
    assert pair.steps(3) == 2 and report(pair.twin).unreplayed == {}
    counts = report(pair.twin)
    assert (counts.fused, counts.fallback) == (4 * once.fused, 4 * once.fallback) != (0, 0)
    assert device == "cpu" or once.fallback == 0
    assert "2 steps replayed" in str(report(pair.twin))


def test_results_are_the_callers_to_keep_with_stocks_type_and_strides(pair):
    pair.steps(2, return_dict=True)
    inputs = pair.inputs | {"return_dict": True}
    kept, expected = pair.twin(**inputs), pair.stock(**inputs)
    assert pair.steps(1, return_dict=True) == 1
    assert type(kept) is type(expected) and kept.sample.stride() == expected.sample.stride()
    assert_same_bits(kept.sample, expected.sample)


class Negated(nn.RMSNorm):
    def forward(self, x):
        return -super().forward(x)


CHANGES = {
    "a LoRA": lambda m: add_lora(m, "other", rank=4),
    "its scale": lambda m: m.set_adapters("default", 0.5),
    "its switch": lambda m: m.disable_adapters(),
    "its fusing": lambda m: m.fuse_lora(),
    "its removal": lambda m: m.unload_lora(),
    "a weight's values": lambda m: m.proj_out.weight.mul_(2),
    "its data": lambda m: setattr(m.proj_out.weight, "data", -m.proj_out.weight.data),
    "its strides": lambda m: setattr(w := attention(m).to_k.weight, "data", w.data.t()),
    "a parameter": lambda m: setattr(m.proj_out, "weight", nn.Parameter(-m.proj_out.weight)),
    "a module": lambda m: setattr(attention(m), "norm_q", nn.Identity()),
    "its class": lambda m: setattr(attention(m).norm_k, "__class__", Negated),
    "a number": lambda m: setattr(attention(m).norm_k, "eps", 0.5),
    "a hook": lambda m: attention(m).register_forward_hook(lambda _, x, y: (2 * y[0], y[1])),
    "a block less": lambda m: m.single_transformer_blocks.pop(0),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_replay_is_never_stale(pair, change):
    pair.change(add_lora)
    assert pair.steps(4) == 2
    before = pair.stock(**pair.inputs)[0]
    pair.change(CHANGES[change])
    assert change == "its fusing" or not torch.equal(pair.stock(**pair.inputs)[0], before)
    assert pair.steps(4) == {
        "a weight's values": 4,
        "a hook": 0,
        "its class": 0,
        "its scale": 4,
        "its switch": 2,
    }.get(change, 1)


def test_weights_that_begin_to_need_gradients_get_another_graph(pair):
    """PyTorch picks products by that, even where gradients are off."""
    pair.change(lambda model: model.requires_grad_(False))
    assert pair.steps(4) == 2
    pair.change(lambda model: attention(model).requires_grad_())
    assert pair.steps(4) == 1


def test_python_arguments_have_graphs_of_their_own(pair):
    assert [pair.steps(3, return_dict=own) for own in (True, False, True)] == [1, 1, 3]


def test_attention_backends_and_pytorchs_settings(pair, monkeypatch):
    registry = attention_dispatch._AttentionBackendRegistry
    names = attention_dispatch.AttentionBackendName
    monkeypatch.setattr(registry, "_active_backend", names.NATIVE)
    assert pair.steps(4) == 2
    with sdpa_kernel(SDPBackend.MATH):
        assert pair.steps(3) == 1
    with torch.inference_mode():
        assert pair.steps(3) == 1
    with attention_dispatch.attention_backend(names._NATIVE_MATH):
        assert pair.steps(11) == 8
    pair.change(lambda model: model.set_attention_backend("native"))
    assert pair.steps(3) == 1


@pytest.mark.filterwarnings("ignore:ditfuse leaves")
def test_a_monkeypatched_class_is_noticed(pair, monkeypatch):
    assert pair.steps(4) == 2
    forward = nn.SiLU.forward
    monkeypatch.setattr(nn.SiLU, "forward", lambda self, x: 0.5 * forward(self, x))
    assert pair.steps(4) == 0 and "not a known library's" in pair.reason()


def own_processor(model):
    base = type(attention(model).processor)
    mine = type("Mine", (base,), {"__call__": lambda *a, **k: base.__call__(*a, **k)})
    mine.__call__.__wrapped__ = base.__call__
    attention(model).set_processor(mine())


def cached(model):
    model.enable_cache(diffusers.PyramidAttentionBroadcastConfig(2, current_timestep_callback=int))


def offloaded(model):
    accelerate.cpu_offload(model, model.device)


@pytest.mark.parametrize(
    ("edit", "words"),
    [(offloaded, "offloading"), (cached, "a cache"), (own_processor, "not a known library's")],
)
def test_code_that_must_run_each_time_is_left_to_run(pair, edit, words):
    pair.change(edit)
    assert pair.steps(4) == 0 and words in pair.reason()


def test_replays_go_on_once_a_hooked_module_is_removed(pair):
    pair.change(lambda m: m.single_transformer_blocks[0].register_forward_hook(lambda *_: None))
    assert pair.steps(3) == 0
    removed = []
    pair.change(lambda model: removed.append(model.single_transformer_blocks.pop(0)))
    assert pair.steps(3) > 0


def test_a_step_that_draws_random_numbers_is_not_replayed(pair):
    pair.change(lambda model: attention(model).to_out.__setitem__(1, nn.Dropout(0.5)))
    outputs = []
    for model in (pair.stock, pair.twin):
        torch.manual_seed(0)
        outputs.append([model(**pair.inputs)[0] for _ in range(4)])
    assert_same_bits(*outputs)
    assert "random numbers" in pair.reason()


def test_an_argument_that_may_change_unseen(pair):
    assert pair.steps(3, joint_attention_kwargs={"unused": object()}) == 0
    assert "takes or returns a object" in pair.reason()


def test_a_replay_with_other_bits_is_not_kept(pair, monkeypatch):
    run = unit.Recording.run
    monkeypatch.setattr(unit.Recording, "run", lambda *call: (-run(*call)[0],))
    assert pair.steps(4) == 0 and "does not give the bits" in pair.reason()


def test_captures_that_do_not_pay_get_rarer(pair):
    replayed = []
    for turn in range(3):
        pair.change(lambda model, turn=turn: setattr(model.norm_out.norm, "eps", 0.1 * turn + 0.1))
        replayed.append(pair.steps(4))
    assert replayed == [2, 1, 0] and "keep changing" in pair.reason()


@pytest.mark.parametrize("how", ["unpatch", "patch again", "del"])
def test_graphs_are_freed_at_once(pair, how):
    assert pair.steps(3) == 1
    (recording,) = map(weakref.ref, vars(pair.twin)[GRAPHS].whole.recordings.values())
    gc.disable()
    try:
        {"unpatch": unpatch, "patch again": patch, "del": lambda _: vars(pair).pop("twin")}[how](
            pair.twin
        )
        assert recording() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, copy.copy, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_a_copy_leaves_them_behind_and_captures_its_own(pair, duplicate):
    pickle.dumps(pair.twin)  # The first time, that notes something on each class.
    assert pair.steps(3) == 1
    original, pair.twin = pair.twin, duplicate(pair.twin)
    pair.steps(1)
    assert pair.steps(2) == 1 and report(original).replayed == 1


def test_two_threads(pair):
    mode, calls = current_step().backend, [pair.sized(3 + n % 2) for n in range(16)]
    for call in calls:
        call["hidden_states"] = torch.randn_like(call["hidden_states"])

    def step(call):
        stream = torch.cuda.Stream() if pair.device == "cuda" else None
        with torch.no_grad(), backend(mode), torch.cuda.stream(stream):
            return pair.twin(**call)[0].cpu()

    expected = [pair.stock(**call)[0].cpu() for call in calls]
    with ThreadPoolExecutor(2) as pool:
        assert_same_bits(list(pool.map(step, calls)), expected)
    assert report(pair.twin).replayed >= 8


@pytest.mark.parametrize("name", ["qwen3", "t5"])
def test_a_text_encoder_with_any_padding_and_with_none(device, name):
    sample = TEXT_ENCODERS[name].small()
    stock = sample.model(torch.bfloat16, device)
    twin, inputs = patch(copy.deepcopy(stock), graphs=True), sample.inputs(16, device)
    options = {"output_hidden_states": True, "use_cache": False}
    for length in (9, 12, 5, 7, 16, 16, 16, 3):
        inputs["attention_mask"] = (torch.arange(16, device=device) < length).long()[None]
        assert_same_bits(*(tensors_of(model(**inputs, **options)) for model in (twin, stock)))
    assert report(twin).replayed >= 3


def test_a_whole_pipeline_with_guidance(device):
    stock = klein(torch.bfloat16, device, small=True)
    stock.register_to_config(is_distilled=False)
    stock.set_progress_bar_config(disable=True)
    twin = patch(copy.deepcopy(stock), graphs=True)
    for prompt in ("a fox", "two hares"):
        options = {"prompt": prompt, "num_inference_steps": 2, "max_sequence_length": 16}
        ours, due = (
            pipe(generator=torch.Generator().manual_seed(0), **options).images[0]
            for pipe in (twin, stock)
        )
        assert ours.tobytes() == due.tobytes()
    replays = [report(part).replayed for part in (twin.transformer, twin.text_encoder, twin.vae)]
    assert (replays, report(twin).unreplayed) == ([6, 2, 0], {})


def test_blocks_in_a_module_of_ones_own_are_reported(pair):
    blocks = patch(pair.stock.transformer_blocks, graphs=True)
    assert "only a model of diffusers" in str(report(blocks))


@pytest.mark.usefixtures("no_model_of_a_gpu")
def test_without_a_gpu_the_option_changes_nothing():
    pair = Pair("cpu")
    with backend("torch"):
        assert pair.steps(3) == 0 and report(pair.twin).unreplayed == {}


@pytest.mark.gpu
def test_a_host_sync_is_found_before_it_can_break_a_capture(pair, monkeypatch):
    def waiting(x, *others, gated=flux2.gated, **options):
        x.sum().item()
        return gated(x, *others, **options)

    monkeypatch.setattr(flux2, "gated", waiting)
    assert pair.steps(4) == 0 and f"the host waits for the GPU at {__file__}" in pair.reason()


@pytest.mark.gpu
def test_a_broken_capture_leaves_pytorch_usable(pair):
    gpu = gpus.gpu_of(torch.device("cuda", torch.cuda.current_device()))
    with pytest.raises(RuntimeError):
        gpu.capture(lambda: torch.ones(1, device="cuda").item(), None)
    assert pair.steps(4) == 2


@pytest.mark.gpu
def test_graphs_share_one_pool(pair):
    assert [pair.steps(3, **pair.sized(height)) for height in (3, 4)] == [1, 1]
    first, second = (r.graph.pool for r in vars(pair.twin)[GRAPHS].whole.recordings.values())
    assert first == second
