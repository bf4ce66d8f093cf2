"""A block that diffusers has copied under another name gets the original's recipe."""

import importlib

import diffusers
import pytest

from benchmarks.dynamo.zoo import ZOO
from ditfuse.patching import search
from ditfuse.patching.family import TABLE
from ditfuse.patching.forwards import MARK
from ditfuse.patching.patcher import patch
from ditfuse.patching.reporting import report
from tests.models.rig import Rig

COPIES = {
    "LongCatImageTransformer2DModel": "LongCatImageTransformerBlock",
    "OvisImageTransformer2DModel": "OvisImageTransformerBlock",
    "BriaFiboTransformer2DModel": "BriaFiboTransformerBlock",
    "HunyuanImageTransformer2DModel": "HunyuanImageSingleTransformerBlock",
    "PAN2Transformer3DModel": "PAN2TokenRefinerBlock",
}


@pytest.mark.parametrize("model", [name for name in COPIES if hasattr(diffusers, name)])
def test_a_renamed_copy_is_fused_with_stocks_bits(device, model):
    rig = Rig(ZOO[model], device)
    rig.assert_all_fused()
    assert COPIES[model] in {type(own).__name__ for own in rig.twin.modules() if MARK in vars(own)}


def test_a_change_to_the_copys_own_file_is_seen(device, monkeypatch):
    rig = Rig(ZOO["ChronoEditTransformer3DModel"], device)
    source = importlib.import_module(type(rig.stock).__module__)
    projections = source._get_qkv_projections
    patch(rig.twin)
    monkeypatch.setattr(
        source, "_get_qkv_projections", lambda *inputs: [2 * x for x in projections(*inputs)]
    )
    with pytest.warns(RuntimeWarning, match="leaves WanAttention unfused"):
        rig.assert_same()
    assert any("code differs" in reason for reason in report(rig.twin).reasons)


def test_a_search_for_copies_makes_no_second_recipe_for_a_known_class():
    assert search.family_in(TABLE["bria_fibo"]) in search._all_denoisers.__wrapped__()
