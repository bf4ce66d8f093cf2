"""diffusers' step caches. FirstBlockCache is part of each family's contract."""

import diffusers
import pytest
import torch

from ditfuse.patching.reporting import report
from ditfuse.samples.denoisers import SAMPLES
from tests.models.rig import Rig

CACHES = {
    "MagCache": lambda: diffusers.MagCacheConfig(
        threshold=10.0, num_inference_steps=3, retention_ratio=0.0, mag_ratios=torch.ones(3)
    ),
    "TaylorSeer": lambda: diffusers.TaylorSeerCacheConfig(
        cache_interval=4, disable_cache_before_step=1, max_order=1
    ),
    "Pyramid Attention Broadcast": lambda: diffusers.PyramidAttentionBroadcastConfig(
        spatial_attention_block_skip_range=2, current_timestep_callback=lambda: 500
    ),
}


@pytest.mark.parametrize("cache", CACHES)
def test_it_skips_what_it_skips_in_stock_with_the_same_bits(device, cache):
    rig = Rig(SAMPLES["flux"].small(), device, batch=1)
    rig.enable(lambda model: model.enable_cache(CACHES[cache]()), "after")
    counts = [0]
    with rig.stock.cache_context("cond"), rig.twin.cache_context("cond"):
        for step in range(3):
            rig.assert_same(hidden_states=rig.inputs["hidden_states"] * (1 + step / 8))
            counts.append(report(rig.twin).fused)
    assert counts[3] < 3 * counts[1] and report(rig.twin).reasons == {}
