import pytest

from ditfuse.models.denoisers import sd3
from ditfuse.patching.reporting import report
from ditfuse.samples.denoisers import SAMPLES
from tests.models.denoisers.contract import FamilyContract, either_order
from tests.models.rig import Rig


class TestSD3(FamilyContract):
    family, sample = sd3.FAMILY, SAMPLES["sd3"]
    left_by_fusing = ("Attention: its processor is a FusedJointAttnProcessor2_0",)
    variants = ({}, {"dual_attention_layers": (0,)}, {"qk_norm": None})

    def with_heads(self, sample, choose):
        heads = choose([1, 2, 3])
        return sample.with_config(num_attention_heads=heads, caption_projection_dim=64 * heads)

    def cacheable_rig(self, device):
        """Stock's cache fails on the last block, which returns no text."""
        rig = Rig(self.sample.small().shallow(3), device)
        del rig.stock.transformer_blocks[-1]
        return rig

    @pytest.mark.parametrize(
        "config", [{"dual_attention_layers": (0,)}, {"qk_norm": None}], ids=["3.5 medium", "3"]
    )
    def test_other_models(self, device, config):
        Rig(self.sample.small().with_config(**config), device).assert_all_fused()

    def test_controlnet_residuals_and_chunked_feed_forward(self, rig):
        rig.stock.enable_forward_chunking(4, dim=1)
        rig.assert_all_fused(block_controlnet_hidden_states=[rig.noise(2, 12, 128)])

    @either_order
    def test_ip_adapter(self, rig, order):
        def adapt(model):
            for block in model.transformer_blocks:
                processor = sd3.attention_processor.SD3IPAdapterJointAttnProcessor2_0(
                    128, 32, 64, 16
                )
                block.attn.set_processor(processor.to(rig.device, rig.dtype))

        rig.enable(adapt, order)
        rig.assert_same(
            joint_attention_kwargs={
                "ip_hidden_states": rig.noise(2, 4, 32),
                "temb": rig.noise(2, 16),
            }
        )
        assert any("SD3IPAdapter" in reason for reason in report(rig.twin).reasons)

    @pytest.mark.gpu
    def test_medium_at_published_width(self):
        medium = {
            "num_attention_heads": 24,
            "caption_projection_dim": 1536,
            "dual_attention_layers": (0,),
        }
        Rig(self.sample.shallow(2).with_config(**medium), "cuda").assert_all_fused()
