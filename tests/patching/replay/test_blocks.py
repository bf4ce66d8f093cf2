"""Where a whole step cannot be replayed, its blocks are. So are a VAE's tiles."""

import copy
import functools
import gc
import weakref

import diffusers
import pytest
import torch
from diffusers.hooks import apply_group_offloading
from diffusers.models.cache_utils import CacheMixin
from torch import nn

from ditfuse.models.denoisers import flux2
from ditfuse.patching.forwards import GRAPHS
from ditfuse.patching.patcher import patch, unpatch
from ditfuse.patching.reporting import report
from ditfuse.samples.autoencoders import AUTOENCODERS, noise
from tests.patching.replay.pair import Pair
from tests.patching.replay.test_graphs import CHANGES, add_lora
from tests.support.bits import assert_same_bits


def blocks(model):
    return [*model.transformer_blocks, *getattr(model, "single_transformer_blocks", ())]


def hook_each_block(model):
    model.seen = seen = []
    for module in model.modules():
        if type(module).__name__.endswith(("TransformerBlock", "ResnetBlock2D")):
            module.register_forward_hook(lambda _, x, y: seen.append(y))


@pytest.mark.parametrize("name", ["flux2", "flux", "qwen-image", "wan", "sdxl"])
def test_hooks_on_blocks_see_stocks_results_and_may_keep_them(device, name):
    pair = Pair(device, name, blocks=2)
    pair.change(hook_each_block)
    assert pair.steps(2) == pair.replayed_blocks == 0
    calls = len(pair.twin.seen) // 2
    assert pair.steps(2) == 0 and pair.replayed_blocks == 2 * calls > 0
    assert_same_bits(pair.twin.seen, pair.stock.seen)
    assert ["has a hook" in reason for reason in report(pair.twin).unreplayed] == [True]
    assert f"{2 * calls} blocks replayed" in str(report(pair.twin))


@pytest.mark.parametrize("change", CHANGES)
def test_a_block_is_never_stale(pair, change):
    pair.change(add_lora), pair.change(hook_each_block)
    pair.steps(3)
    assert pair.replayed_blocks == 2
    pair.change(CHANGES[change])
    pair.steps(4)
    assert pair.replayed_blocks > 2


def test_a_hook_that_changes_its_block_or_a_library_for_each_call(pair, monkeypatch):
    usual = torch.nn.functional.scaled_dot_product_attention

    def hook(model):
        first, last = blocks(model)
        steps = iter(range(100))

        def before(block, args):
            block.attn.norm_q.eps = 0.5 if next(steps) == 4 else 1e-6
            if model.halving:
                torch.nn.functional.scaled_dot_product_attention = lambda **k: usual(**k) / 2

        def after(*_):
            torch.nn.functional.scaled_dot_product_attention = usual

        model.halving = False
        first.register_forward_pre_hook(before), last.register_forward_hook(after)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", usual)
    pair.change(hook)
    pair.steps(6)
    replayed = pair.replayed_blocks
    pair.change(lambda model: setattr(model, "halving", True))
    pair.steps(3)
    assert pair.replayed_blocks == replayed > 4


def test_a_hook_inside_a_block_leaves_its_attention_and_the_other_blocks(pair):
    pair.change(lambda model: blocks(model)[0].norm2.register_forward_hook(lambda _, x, y: 2 * y))
    pair.steps(3)
    assert pair.replayed_blocks == 2


CACHES = {
    "FirstBlockCache": lambda: diffusers.FirstBlockCacheConfig(threshold=0.01),
    "TaylorSeer": lambda: diffusers.TaylorSeerCacheConfig(
        cache_interval=2, disable_cache_before_step=3
    ),
    "MagCache": lambda: diffusers.MagCacheConfig(
        mag_ratios=torch.ones(10), num_inference_steps=10, max_skip_steps=1
    ),
}


@pytest.mark.parametrize("cache", CACHES)
def test_step_caches(device, cache):
    pair = Pair(device, "flux", blocks=2)
    pair.change(lambda model: model.enable_cache(CACHES[cache]()))
    with (
        CacheMixin.cache_context(pair.stock, "steps"),
        CacheMixin.cache_context(pair.twin, "steps"),
    ):
        assert pair.steps(8) == 0
    assert pair.replayed_blocks >= 6


def test_cache_dit(device):
    cache_dit = pytest.importorskip("cache_dit")
    pair = Pair(device, "flux", blocks=3)
    options = {"max_warmup_steps": 3, "Fn_compute_blocks": 1, "num_inference_steps": 8}
    pair.change(
        lambda m: cache_dit.enable_cache(m, cache_config=cache_dit.DBCacheConfig(**options))
    )
    try:
        assert pair.steps(8) == 0
    finally:
        pair.change(cache_dit.disable_cache)
    assert pair.replayed_blocks >= 8


def _timed(model):
    forward = model.forward
    model.forward = lambda *args, **kwargs: forward(*args, **kwargs)


def test_a_forward_that_is_wrapped_after_patch_is_replayed_whole(pair):
    pair.change(_timed)
    assert pair.steps(4) == 2 and pair.reason() == ""


def test_a_forward_that_was_wrapped_before_patch_is_replayed_by_blocks(device):
    pair = Pair(device, "sd3")
    unpatch(pair.twin)
    pair.twin.forward = functools.partial(type(pair.twin).forward.__wrapped__, pair.twin)
    patch(pair.twin, graphs=True)
    assert pair.steps(4) == 0 and pair.replayed_blocks >= 2
    assert "other code has wrapped its forward" in pair.reason()


def test_code_between_blocks_that_a_graph_cannot_hold(pair, monkeypatch):
    """On a GPU it waits. Only a capture can show that it is unfit."""
    usual = flux2.stock.Flux2Modulation.forward
    waiting = lambda self, temb: usual(self, temb * bool(temb.isfinite().all()))  # noqa: E731
    monkeypatch.setattr(flux2.stock.Flux2Modulation, "forward", waiting)
    assert pair.steps(5) == 0 and pair.replayed_blocks == 2
    assert ("host waits" if pair.device == "cuda" else "not a known library's") in pair.reason()


def test_a_step_that_changes_its_own_state_leaves_its_blocks_at_rest(pair, monkeypatch):
    usual = flux2.stock.Flux2Modulation.forward

    def counting(self, temb):
        self.calls = getattr(self, "calls", 0) + 1
        return usual(self, temb)

    monkeypatch.setattr(flux2.stock.Flux2Modulation, "forward", counting)
    assert pair.steps(6) == 0 and pair.replayed_blocks == 4
    assert [*report(pair.twin).unreplayed] == [
        "Flux2Transformer2DModel: its step changes its own state"
    ]


def test_blocks_under_offloading_are_not_captured(pair):
    options = {"offload_type": "block_level", "num_blocks_per_group": 1}
    pair.change(lambda model: apply_group_offloading(model.cpu(), pair.device, **options))
    assert pair.steps(4) == pair.replayed_blocks == 0 and "offloading" in pair.reason()


def test_a_removed_block_is_freed_with_its_graph(pair):
    pair.change(lambda m: [b.register_forward_hook(lambda *_: None) for b in blocks(m)])
    pair.steps(3)
    graphs = vars(pair.twin)[GRAPHS]
    recordings = [
        weakref.ref(r)
        for own in filter(None, graphs._blocks.values())
        for r in own.recordings.values()
    ]
    weight = weakref.ref(pair.twin.single_transformer_blocks[0].attn.to_out.weight)
    gc.disable()
    try:
        pair.twin.single_transformer_blocks = nn.ModuleList()
        assert (weight(), [own() is None for own in recordings]) == (None, [False, True])
    finally:
        gc.enable()


def test_frozen_blocks_go_on_and_none_is_added(pair):
    pair.change(hook_each_block)
    pair.steps(2)
    patch(pair.twin, graphs="frozen")
    pair.steps(1), pair.steps(4, **pair.sized(5))
    assert pair.replayed_blocks == 2


@pytest.mark.parametrize("name", ["kl", "flux2", "minimax-h3-image"])
def test_a_vaes_tiles_are_replayed_and_a_whole_picture_is_not(device, name):
    sample = AUTOENCODERS[name].small()
    stock = sample.model(torch.bfloat16, device)
    twin = patch(copy.deepcopy(stock), graphs=True)

    def decode():
        z = torch.randn_like(noise((*sample.latent_shape[:-2], 12, 12), torch.bfloat16, device, 1))
        assert_same_bits(twin.decode(z).sample, stock.decode(z).sample)
        return report(twin).replayed_blocks

    stock.disable_tiling(), twin.disable_tiling()
    assert [decode() for _ in range(3)] == [0] * 3
    for vae in (stock, twin):
        if name.startswith("minimax"):
            ratio = vae.spatial_compression_ratio
            vae.enable_tiling(4 * ratio, 4 * ratio, ratio, ratio)
        else:
            vae.enable_tiling()
            ratio = vae.tile_sample_min_size // vae.tile_latent_min_size
            vae.tile_sample_min_size, vae.tile_latent_min_size = 4 * ratio, 4
    assert 0 < decode() < decode()
    assert report(twin).unreplayed == {}
