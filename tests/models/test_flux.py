import torch

from ditfuse.models import flux
from ditfuse.patching.patcher import report
from ditfuse.samples.denoisers import SAMPLES
from tests.models.contract import ContextParallelContract, FamilyContract, either_order
from tests.models.rig import Rig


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
        Rig(self.sample.small().with_config(num_single_layers=3), device).assert_all_fused()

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
