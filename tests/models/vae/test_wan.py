import io

import pytest
import torch

from ditfuse.models.vae import wan  # noqa: F401  It ties this file to its recipes.
from ditfuse.patching.family import TABLE
from ditfuse.patching.reporting import report
from ditfuse.patching.search import family_in
from ditfuse.runtime.choice import backend
from ditfuse.samples.autoencoders import AUTOENCODERS
from tests.models.rig import on_kernels
from tests.models.vae.contract import BriefContract, Contract
from tests.support.bits import assert_same_bits
from tests.support.tensors import real_strides


@pytest.mark.without_a_gpu("essential", "smoke")
class TestWan21(Contract):
    family, sample = family_in(TABLE["vae.wan"]), AUTOENCODERS["wan"]

    def enable_small_tiles(self, vae):
        vae.enable_tiling(8, 8, 8, 8)

    @pytest.mark.essential
    def test_a_stream_keeps_stocks_cache_and_either_decoder_can_go_on(self, device):
        pair, found = self.pair(device), []
        for decoders in ([pair.stock] * 3, [pair.twin, pair.twin, pair.stock]):
            cache = [None] * 40
            with on_kernels():
                frames = [
                    vae.decoder(z, feat_cache=cache, feat_idx=[0])
                    for vae, z in zip(decoders, pair.inputs["decode"].split(1, 2))
                ]
            found.append(frames + [entry for entry in cache if isinstance(entry, torch.Tensor)])
        assert_same_bits(*found)

    @pytest.mark.essential
    @pytest.mark.parametrize("seen_by", ["its owner", "a hook"])
    def test_a_cache_that_other_code_sees_holds_stocks_plain_tensors(self, device, seen_by):
        def keep(vae, cache):
            frames = [entry for entry in cache if not isinstance(entry, (str, type(None)))]
            torch.save(frames, file := io.BytesIO())
            vae.seen += torch.load(io.BytesIO(file.getvalue()))
            cache[:] = [x.clone() if isinstance(x, torch.Tensor) else x for x in cache]

        pair = self.pair(device)
        z = pair.inputs["decode"][:, :, :2]
        for vae in (pair.stock, pair.twin):
            vae.seen, cache = [], [None] * 40
            with torch.no_grad(), backend("auto" if device == "cuda" else "torch"):
                if seen_by == "a hook":
                    hook = lambda _, args, given, y, vae=vae: keep(vae, given["feat_cache"])  # noqa: E731
                    vae.decoder.mid_block.register_forward_hook(hook, with_kwargs=True)
                    vae.seen.append(vae.decode(z).sample)
                for frame in z.split(1, 2) if seen_by == "its owner" else ():
                    vae.seen.append(vae.decoder(frame, feat_cache=cache, feat_idx=[0]))
                    keep(vae, cache)
        assert_same_bits(pair.twin.seen, pair.stock.seen)
        assert [*map(real_strides, pair.twin.seen)] == [*map(real_strides, pair.stock.seen)]
        assert len(pair.stock.seen) > 10 and report(pair.twin).fused + report(pair.twin).fallback


class TestWan22(BriefContract):
    family, sample = family_in(TABLE["vae.wan"]), AUTOENCODERS["wan2.2"]
