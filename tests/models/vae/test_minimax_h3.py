from unittest import mock

import diffusers
import pytest
import torch

from ditfuse.models.vae import minimax_h3  # noqa: F401  It ties this file to its recipes.
from ditfuse.models.vae import minimax_h3_pairs as pairs
from ditfuse.models.vae import minimax_h3_tiles as tiles
from ditfuse.patching.family import TABLE
from ditfuse.patching.search import family_in
from ditfuse.runtime.choice import backend
from ditfuse.samples.autoencoders import AUTOENCODERS, noise
from tests.models.vae.contract import Contract, Pair
from tests.support.bits import assert_same_bits


class TestMiniMaxH3(Contract):
    family, sample = family_in(TABLE["vae.minimax_h3"]), AUTOENCODERS["minimax-h3"]
    frames = {"decode": 12, "encode": 17}  # noqa: RUF012

    def halves(self, direction):
        return False

    def enable_small_tiles(self, vae):
        vae.enable_tiling(8, 8, 4, 4)

    @pytest.mark.parametrize("tokens", [4, 5, 7])
    def test_clips_and_tiles_are_joined_as_in_stock(self, device, tokens):
        def cheap_decoder(vae):
            del vae.decoder.transformer_blocks[1:]
            self.enable_small_tiles(vae)

        pair = self.pair(device, feature=cheap_decoder)
        pair.inputs["decode"] = noise(
            (4, tokens, 3, 3 if tokens == 4 else 2), torch.bfloat16, device
        )
        pair.assert_all_fused("decode")

    @pytest.mark.filterwarnings("ignore:Mismatch dtype")
    def test_all_weights_in_bf16(self, device):
        self.pair(device, feature=lambda vae: vae.bfloat16()).assert_all_fused()


@pytest.fixture
def paired(device, monkeypatch):
    """A function that decodes a few tiles, and says whether they went in pairs."""
    monkeypatch.setattr(tiles, "_has_room_for_pairs", lambda *_: True)
    monkeypatch.setattr(tiles, "in_pairs", spy := mock.Mock(side_effect=pairs.in_pairs))
    monkeypatch.setattr(pairs._pairs_agree, "verdicts", {})
    pair = Pair(TestMiniMaxH3.sample.small(), device, feature=lambda v: v.enable_tiling(8, 8, 4, 4))
    z, linear = noise((4, 4, 2, 4), torch.bfloat16, device), torch.nn.functional.linear

    def decode(change=lambda vae: None, error_in_pairs=0.0):
        def product(x, *weights):
            """Only the error depends on the number of samples."""
            y = torch.cat([linear(own, *weights) for own in x.split(1)])
            return y * (1 + error_in_pairs) if len(x) > 1 else y

        change(pair.stock), change(pair.twin), spy.reset_mock()
        monkeypatch.setattr(torch.nn.functional, "linear", product)
        with torch.no_grad(), backend("auto" if device == "cuda" else "torch"):
            assert_same_bits(pair.twin.decode(z).sample, pair.stock.decode(z).sample)
        return spy.called

    return decode


def _scaled_by(factor):
    return lambda vae: vae.decoder.transformer_blocks[1].scale2.data.fill_(factor)


def test_tiles_go_in_pairs_until_other_code_could_tell(paired):
    seen = []
    assert paired()
    assert not paired(
        lambda vae: vae.decoder.proj_out.register_forward_hook(lambda m, x, y: seen.append(len(y)))
    )
    assert set(seen) == {1}


def test_tiles_stay_apart_if_a_product_depends_on_its_rows(paired):
    assert not paired(error_in_pairs=2**-7)


def test_a_block_without_effect_gives_no_verdict_on_pairs(paired):
    assert not paired(_scaled_by(0)) and not pairs._pairs_agree.verdicts
    assert paired(_scaled_by(0.1))


@pytest.mark.parametrize(("frames", "has_room"), [(119, True), (34, False)])
def test_only_a_long_video_leaves_room_for_a_pair(frames, has_room):
    with torch.device("meta"):
        vae = diffusers.AutoencoderKLMiniMaxH3()
        assert tiles._has_room_for_pairs(vae, torch.empty(1, 24, 7, 34, 60), frames) == has_room
