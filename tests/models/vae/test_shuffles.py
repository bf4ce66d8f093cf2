from unittest import mock

import pytest
import torch
from diffusers.models.autoencoders.autoencoder_kl_wan import DupUp3D

from ditfuse.models.vae import shuffles
from ditfuse.samples.autoencoders import AUTOENCODERS
from tests.models.vae.contract import Pair
from tests.support.bits import assert_same_bits


@pytest.mark.parametrize("first_chunk", [False, True])
@pytest.mark.parametrize(("frames", "repeats"), [(2, 8), (2, 4), (2, 2), (2, 1), (1, 4), (1, 2)])
def test_wans_shortcut(frames, repeats, first_chunk):
    block, x = (frames, 2, 2), torch.randn(2, 24, 3, 2, 5)
    due = DupUp3D(24, 24 * repeats // (4 * frames), frames, 2)(x, first_chunk)
    skipped = (frames - 1) * first_chunk
    assert shuffles.can_repeat(block, repeats)
    assert_same_bits(shuffles.spread(block, skipped, shuffles.blocks_of(x, block, repeats)), due)
    restated = shuffles.as_stock(x, block, skipped, repeats)
    assert torch.equal(restated, due) and restated.stride() == due.stride()


def test_repeats_that_no_view_can_give():
    assert not any(shuffles.can_repeat((2, 2, 2), repeats) for repeats in (3, 16))


@pytest.mark.parametrize("name", ["wan2.2", "ltx2"])
def test_a_decoder_takes_them(device, name):
    with mock.patch.object(shuffles, "spread", side_effect=shuffles.spread) as spread:
        Pair(AUTOENCODERS[name].small(), device).assert_all_fused("decode")
    assert spread.called
