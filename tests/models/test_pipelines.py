"""From the prompt to the pixels, through diffusers' own pipelines. Most of them are modular."""

import functools

import pytest
import torch

from benchmarks.support.pipelines import PIPELINES, draw
from ditfuse.patching.verification import side_by_side
from ditfuse.runtime.choice import backend

pytest.importorskip("diffusers", minversion="0.43")

from ditfuse.models.denoisers import (
    basic,  # noqa: F401
    flux3,  # noqa: F401
    krea2,  # noqa: F401
    minimax_h3,  # noqa: F401
    qwen_image21,  # noqa: F401
)


@pytest.mark.parametrize("name", PIPELINES, ids=lambda name: name.partition(",")[0])
def test_a_whole_picture_has_stocks_bytes(name, device, monkeypatch):
    """The interpreter is too slow for it, so a CPU runs the recipes on the ops' references."""
    monkeypatch.setattr("ditfuse.models.parts.norms.SMALL", 0)
    pipeline = PIPELINES[name](device, small=True)
    picture = functools.partial(draw, name, pipeline, 16 if name == "SDXL" else 64)
    with backend("auto" if torch.cuda.is_available() else "torch"):
        found = side_by_side(pipeline, lambda label: picture(), [])
    assert found.identical and found.report.unpatched == {}
    known = [status for status in found.report.parts.values() if "skipped" not in status]
    assert len(known) >= 3 and not any(", 0 fused calls, 0 fallbacks" in own for own in known)
    assert [r for r in found.report.reasons if "set to 'torch'" not in r] == []
