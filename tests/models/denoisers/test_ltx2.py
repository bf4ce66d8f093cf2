from types import MappingProxyType

import pytest
import torch

from ditfuse.models.denoisers import ltx2
from ditfuse.samples.denoisers import SAMPLES
from tests.models.denoisers.contract import ContextParallelContract, FamilyContract
from tests.models.rig import Rig

LATER_MODELS = dict.fromkeys(
    ("gated_attn", "audio_gated_attn", "cross_attn_mod", "audio_cross_attn_mod", "perturbed_attn"),
    True,
)


class TestLTX2(FamilyContract, ContextParallelContract):
    family, sample = ltx2.FAMILY, SAMPLES["ltx2"]
    fuses_whole_model = False
    # Stock can split neither the text mask nor the attention between audio and video.
    parallel_inputs = MappingProxyType({"encoder_attention_mask": None, "isolate_modalities": True})

    variants = ({}, {"rope_type": "interleaved"}, LATER_MODELS)

    def with_heads(self, sample, choose):
        return self.with_both_heads(sample, choose([1, 2, 3]), choose([1, 2]))

    def with_both_heads(self, sample, video, audio):
        return sample.with_config(
            num_attention_heads=video,
            cross_attention_dim=128 * video,
            audio_num_attention_heads=audio,
            audio_cross_attention_dim=64 * audio,
        )

    def test_one_video_head_beside_two_audio_heads(self, device):
        Rig(self.with_both_heads(self.sample.small(), 1, 2), device).assert_all_fused()

    def test_one_timestep_for_two_samples_stays_fused(self):
        pytest.skip("stock needs a timestep for each sample")

    def test_interleaved_pairs_and_a_timestep_for_each_token(self, device):
        rig = Rig(self.sample.small().with_config(rope_type="interleaved"), device)
        timesteps = {
            "timestep": 1000 * torch.rand(2, 12, device=device),
            "audio_timestep": rig.inputs["timestep"],
        }
        rig.assert_all_fused(**timesteps, use_cross_timestep=True)

    @pytest.mark.parametrize(
        "kept", [[0.0, 0.0], [1.0, 0.0]], ids=["all perturbed", "one perturbed"]
    )
    def test_head_gates_text_modulation_and_perturbation(self, device, kept):
        rig = Rig(
            self.sample.small().with_config(**LATER_MODELS, use_prompt_adaln_single=any(kept)),
            device,
        )
        mask = torch.tensor(kept).to(device, rig.dtype)
        rig.assert_all_fused(spatio_temporal_guidance_blocks=[0], perturbation_mask=mask)

    def test_isolated_modalities(self, rig):
        rig.assert_all_fused(isolate_modalities=True)

    def cacheable_rig(self, device):
        pytest.skip("stock's FirstBlockCache does not work on this family")

    def without_host_copies(self, rig):
        return {
            "video_coords": rig.stock.rope.prepare_video_coords(2, *rig.sample.grid, rig.device)
        }

    def parallel_sample(self):
        return self.sample.small().with_config(rope_type="interleaved")
