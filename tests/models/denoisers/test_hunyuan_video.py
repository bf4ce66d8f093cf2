import pytest

from ditfuse.models.denoisers import hunyuan_video
from ditfuse.patching.patcher import patch
from ditfuse.patching.reporting import report
from ditfuse.samples.denoisers import SAMPLES
from tests.models.denoisers.contract import FamilyContract
from tests.models.rig import Rig, on_kernels, tensors_of
from tests.support.bits import assert_same_bits


class TestHunyuanVideo(FamilyContract):
    family, sample = hunyuan_video.FAMILY, SAMPLES["hunyuan-video"]
    variants = ({}, {"image_condition_type": "token_replace"})

    def test_attention_without_text_runs_as_stock(self, rig):
        x = rig.noise(2, 12, 256)
        with on_kernels():
            outputs = [m.transformer_blocks[0].attn(x) for m in (patch(rig.twin), rig.stock)]
        assert_same_bits(*map(tensors_of, outputs))
        assert any("not given encoder_hidden_states" in r for r in report(rig.twin).reasons)

    def test_the_stream_is_contiguous_only_while_no_hook_can_see_it(self, rig, monkeypatch):
        seen, block, feed_forward = (
            [],
            patch(rig.twin).transformer_blocks[0],
            hunyuan_video.feed_forward,
        )

        def watching(x, *others, **options):
            seen.append(x.is_contiguous())
            return feed_forward(x, *others, **options)

        monkeypatch.setattr(hunyuan_video, "feed_forward", watching)
        rig.assert_same()
        with block.register_forward_hook(lambda *_: None):
            rig.assert_same()
        rig.assert_same()
        assert seen[::2] == [True, False, True] and report(rig.twin).reasons == {}

    def test_another_head_size(self, device):
        sizes = {"attention_head_dim": 256, "rope_axes_dim": (64, 96, 96), "num_attention_heads": 1}
        Rig(self.sample.small().with_config(**sizes), device, batch=1).assert_all_fused()

    def test_the_first_frame_takes_other_parameters(self, device):
        sample = self.sample.small().with_config(
            image_condition_type="token_replace", num_single_layers=2
        )
        Rig(sample, device).assert_all_fused()

    @pytest.mark.gpu
    def test_token_replace_at_published_width(self):
        Rig(
            self.sample.shallow(1).with_config(image_condition_type="token_replace"), "cuda"
        ).assert_all_fused()
