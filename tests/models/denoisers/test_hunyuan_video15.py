from unittest import mock

import pytest

from ditfuse.models.denoisers import hunyuan_video15
from ditfuse.models.parts import masks
from ditfuse.samples.denoisers import SAMPLES
from tests.models.denoisers.contract import FamilyContract


@pytest.mark.without_a_gpu("essential", "smoke")
class TestHunyuanVideo15(FamilyContract):
    family, sample = hunyuan_video15.FAMILY, SAMPLES["hunyuan-video15"]
    cacheable = False
    capturable = False

    @pytest.mark.essential
    @pytest.mark.parametrize("scores", [masks._SCORES, (-1.0,)], ids=["known", "unknown"])
    def test_a_large_mask_is_written_as_numbers_if_that_keeps_the_bits(
        self, rig, scores, monkeypatch, no_verdicts
    ):
        (
            monkeypatch.setattr(masks, "FEWEST_TOKENS", 0),
            monkeypatch.setattr(masks, "_SCORES", scores),
        )
        monkeypatch.setattr(masks, "_booleans", booleans := mock.Mock(side_effect=masks._booleans))
        rig.enable(lambda model: None, "after")
        rig.assert_same()
        assert not rig.inputs["encoder_attention_mask"].all()
        assert (booleans.call_count == 1) == (scores != (-1.0,))  # Its experiment makes one.
