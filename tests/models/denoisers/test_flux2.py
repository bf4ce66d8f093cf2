import dataclasses

import pytest
import torch

from ditfuse.cli.demo import denoise
from ditfuse.models.denoisers import flux2
from ditfuse.patching.patcher import patch
from ditfuse.patching.reporting import report
from ditfuse.runtime.choice import backend
from ditfuse.samples.denoisers import SAMPLES
from tests.models.denoisers.contract import ContextParallelContract, FamilyContract, either_order
from tests.models.rig import Rig, on_kernels
from tests.support.bits import assert_same_bits, differs

pytestmark = pytest.mark.without_a_gpu


class TestFlux2(FamilyContract, ContextParallelContract):
    family, sample = flux2.FAMILY, SAMPLES["flux2"]

    def cacheable_rig(self, device):
        """Stock's cache fails on the way from double to single blocks."""
        return Rig(self.sample.small().with_config(num_layers=3, num_single_layers=0), device)

    @either_order
    def test_kv_cache(self, device, order):
        def use_cache(model):
            for block in model.transformer_blocks:
                block.attn.set_processor(flux2.stock.Flux2KVAttnProcessor())
            for block in model.single_transformer_blocks:
                block.attn.set_processor(flux2.stock.Flux2KVParallelSelfAttnProcessor())

        rig = Rig(self.sample.small(), device)
        rig.enable(use_cache, order)
        extract = {"kv_cache_mode": "extract", "num_ref_tokens": 4}
        (expected, stock_cache), (actual, cache) = (
            rig.run(m, **extract) for m in (rig.stock, rig.twin)
        )
        assert_same_bits(actual, expected)
        assert_same_bits(
            rig.run(rig.twin, kv_cache=cache, kv_cache_mode="cached"),
            rig.run(rig.stock, kv_cache=stock_cache, kv_cache_mode="cached"),
        )
        assert report(rig.twin).reasons == {} and report(rig.twin).fused > 0

    def test_attention_mask(self, rig):
        mask = torch.rand(2, 1, 1, 20, device=rig.device) > 0.3
        rig.assert_all_fused(joint_attention_kwargs={"attention_mask": mask})

    def test_fp16_overflow_clips_as_stock(self, device):
        rig = Rig(self.sample.small(), device, torch.float16)
        x = 60000 + 100 * rig.noise(2, 8, 256)
        parameters = torch.cat([rig.noise(2, 512), torch.full((2, 256), 1e4).to(x)], 1)
        with on_kernels():
            expected, actual = (
                m.single_transformer_blocks[0](x, None, parameters)
                for m in (rig.stock, patch(rig.twin))
            )
        assert expected.max() == 65504
        assert_same_bits(actual, expected)
        assert report(rig.twin).fused > 0

    def test_blocks_neither_concatenate_nor_copy_in_pytorch(self, rig):
        called = set()

        class Watch(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, function, types, args=(), kwargs=None):
                called.add(function.__name__)
                return function(*args, **(kwargs or {}))

        image, text, tables = (
            rig.noise(1, 12, 256),
            rig.noise(1, 8, 256),
            rig.noise(2, 20, 128).float(),
        )
        double, single = (
            patch(rig.twin).transformer_blocks[0],
            rig.twin.single_transformer_blocks[0],
        )
        parameters = rig.noise(2, 1, 6 * 256)

        def blocks():
            double(image, text, *parameters, tables)
            single(image, None, parameters[0, :, : 3 * 256], tables[:, :12])

        with on_kernels():
            blocks()  # The self-checks may copy.
            with Watch():
                blocks()
        assert "linear" in called
        assert not called & {"cat", "contiguous", "clone", "copy_", "mul", "add"}

    @pytest.mark.gpu
    def test_klein_denoises_to_the_same_latents(self):
        rig = Rig(self.sample, "cuda", batch=1)
        patch(rig.twin)
        for steps in (4, 28):
            with torch.no_grad():
                expected, actual = (
                    [*denoise(self.sample, model, rig.inputs, steps)][-1]
                    for model in (rig.stock, rig.twin)
                )
            assert expected.isfinite().all()
            assert_same_bits(actual, expected)
        rig.assert_all_fused(**self.sample.inputs(rig.stock, rig.dtype, "cuda", batch=2))

    @pytest.mark.gpu
    @pytest.mark.parametrize(
        ("changes", "config", "dtype"),
        [
            ({"grid": (1, 37, 53), "text": 77}, {}, torch.bfloat16),
            ({}, {}, torch.float16),
            ({}, {"num_attention_heads": 32}, torch.bfloat16),
            ({}, {"num_attention_heads": 48, "guidance_embeds": True}, torch.bfloat16),
        ],
        ids=["odd resolution", "fp16", "klein 9B", "dev"],
    )
    def test_other_sizes(self, changes, config, dtype):
        sample = dataclasses.replace(
            (self.sample.shallow(2) if config else self.sample).with_config(**config), **changes
        )
        Rig(sample, "cuda", dtype, batch=1).assert_all_fused()


@pytest.mark.each_torch
@pytest.mark.parametrize("kind", [torch.nn.LayerNorm, torch.nn.SiLU])
def test_a_compiled_block_notices_a_class_that_is_monkeypatched_later(device, monkeypatch, kind):
    rig = Rig(SAMPLES["flux2"].small(), device)
    torch.compiler.reset()
    for model in (rig.stock, patch(rig.twin)):
        model.compile_repeated_blocks(backend="eager")
    with torch.no_grad(), backend("torch"):
        before = rig.twin(**rig.inputs)
        monkeypatch.setattr(kind, "forward", lambda module, x: x * 0.5)
        with pytest.warns(RuntimeWarning, match="ditfuse leaves"):
            after = rig.twin(**rig.inputs)
        assert_same_bits(after, rig.stock(**rig.inputs))
    assert differs(after[0], before[0])
