import torch
from diffusers import FlowMatchEulerDiscreteScheduler, FluxPipeline

from ditfuse.models.denoisers import flux
from ditfuse.patching.patcher import patch
from ditfuse.patching.reporting import report
from ditfuse.samples.denoisers import SAMPLES
from tests.models.denoisers.contract import ContextParallelContract, FamilyContract, either_order
from tests.models.denoisers.mutations import cast_inputs_of_linears
from tests.models.rig import Rig, on_kernels
from tests.support.bits import assert_same_bits


class TestFlux(FamilyContract, ContextParallelContract):
    family, sample = flux.FAMILY, SAMPLES["flux"]

    def test_controlnet_residuals_and_a_mask(self, device):
        rig = Rig(self.sample.small().shallow(2), device)
        rig.assert_all_fused(
            controlnet_block_samples=[rig.noise(2, 12, 256)],
            controlnet_single_block_samples=[rig.noise(2, 12, 256)],
            joint_attention_kwargs={"attention_mask": torch.rand(2, 1, 1, 20, device=device) > 0.3},
        )

    def test_single_blocks_hand_their_streams_on(self, device):
        rig, addresses = Rig(self.sample.small().with_config(num_single_layers=3), device), []
        for block in rig.twin.single_transformer_blocks:
            block.norm.register_forward_pre_hook(lambda _, x: addresses.append(x[0].data_ptr()))
            block.register_forward_hook(lambda _, x, y: addresses.append(y[0].data_ptr()))
        rig.assert_all_fused()
        assert addresses[1:-1:2] == addresses[2::2] != []  # Each reads what the one before wrote.

    def test_two_pictures_for_one_embedded_prompt(self, rig):
        def latents(model):
            pipeline = FluxPipeline(FlowMatchEulerDiscreteScheduler(), *[None] * 5, model)
            with on_kernels():
                return pipeline(
                    prompt_embeds=rig.inputs["encoder_hidden_states"][:1],
                    pooled_prompt_embeds=rig.inputs["pooled_projections"][:1],
                    num_images_per_prompt=2,
                    num_inference_steps=2,
                    height=32,
                    width=32,
                    generator=torch.Generator().manual_seed(0),
                    output_type="latent",
                ).images

        assert_same_bits(latents(patch(rig.twin)), latents(rig.stock))
        assert report(rig.twin).fused > 0 and report(rig.twin).reasons == {}

    def test_one_feed_forward_in_fp32(self, device):
        def mix(model):
            model.transformer_blocks[0].ff.float()
            cast_inputs_of_linears(model)

        rig = Rig(self.sample.small().with_config(num_layers=2), device, torch.float16)
        rig.enable(mix, "after")
        rig.assert_same()

    def test_a_narrower_mlp_in_a_single_block(self, rig):
        def narrow(model):
            block = model.single_transformer_blocks[0]
            block.proj_mlp = torch.nn.Linear(256, 96).to(rig.device, rig.dtype)
            block.proj_out = torch.nn.Linear(256 + 96, 256).to(rig.device, rig.dtype)

        rig.enable(narrow, "after")
        rig.assert_all_fused()

    def test_a_method_that_is_replaced_on_one_module(self, rig):
        usual = rig.run(rig.stock)[0]
        rig.enable(
            lambda m: setattr(m.transformer_blocks[0].ff.net[0], "gelu", torch.relu), "after"
        )
        assert not torch.equal(rig.assert_same(), usual)

    def test_a_norm_over_two_axes(self, rig):
        def replace(model):
            norm = torch.nn.LayerNorm([2, 128]).to(rig.device, rig.dtype)
            model.transformer_blocks[0].attn.norm_q = norm

        rig.enable(replace, "after")
        rig.assert_same()

    @either_order
    def test_ip_adapter(self, rig, order):
        def adapt(model):
            processor = flux.stock.FluxIPAdapterAttnProcessor(
                256, 32, device=rig.device, dtype=rig.dtype
            )
            model.transformer_blocks[0].attn.set_processor(processor)

        rig.enable(adapt, order)
        rig.assert_same(joint_attention_kwargs={"ip_hidden_states": [rig.noise(2, 4, 32)]})
        (reason,) = report(rig.twin).reasons
        assert "FluxIPAdapterAttnProcessor" in reason
