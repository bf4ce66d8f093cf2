import dataclasses

import pytest

from ditfuse.models.denoisers import qwen_image21
from ditfuse.patching.patcher import patch
from ditfuse.patching.reporting import report
from ditfuse.samples.denoisers import SAMPLES
from tests.models.denoisers.contract import FamilyContract
from tests.models.rig import Rig
from tests.support.bits import assert_same_bits


@pytest.mark.without_a_gpu("essential", "smoke")
class TestQwenImage21(FamilyContract):
    family, sample = qwen_image21.FAMILY, SAMPLES["qwen-image21"]
    cacheable = False
    follows_backend = reports_a_processor = False
    variants = ({}, {"causal_condition": False})
    capturable = False
    other_grids = ((6, 10), (12, 3))  # Its prompt has a slot for every four tokens.

    @pytest.mark.essential
    def test_editing_with_the_kv_cache(self, device):
        rig = Rig(dataclasses.replace(self.sample.small(), grid=(2, 4, 2)), device)
        outputs = []
        for model in (rig.stock, patch(rig.twin)):
            cache = qwen_image21.stock.QwenImage21KVCache(1)
            modes = ("extract", "cached", "cached")
            outputs.append([rig.run(model, kv_cache=cache, kv_cache_mode=m)[0] for m in modes])
        assert_same_bits(*outputs)
        assert report(rig.twin).fused > 0 == report(rig.twin).fallback
