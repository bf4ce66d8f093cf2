import json
import os
import subprocess
import sys

import pytest
import triton

from tests.kernels import offline

# They read a few bytes here and there, or keep each of a mean's lanes in one thread.
NARROW_READERS = ("group norm'", "Q4_K", "mean's row backward", "gemma's norm")
_TO_FP8 = ("fp8'", "SwiGLU to fp8", "norm to fp8")
_LATER = [pytest.mark.each_triton, pytest.mark.slow]
TARGETS = [pytest.param(name, marks=pytest.mark.long) for name in ("sm_80", "sm_89")]
TARGETS += [pytest.param("sm_90", marks=pytest.mark.each_triton)]
TARGETS += [pytest.param(name, marks=_LATER) for name in ("sm_100", "sm_120", "gfx942")]


@pytest.mark.parametrize("target", TARGETS)
def test_every_template_compiles_cleanly(target):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    result = subprocess.run(
        [sys.executable, offline.__file__, target], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    facts = json.loads(result.stdout)
    # These show that the search for fused instructions can find one, in PTX and in machine code.
    if target == "sm_90" or (target == "sm_120" and triton.__version__.startswith("3.6.")):
        assert facts.pop("with fusion on")["fused"] > 0
    assert facts.keys() == offline.launches(target).keys()
    for label, found in facts.items():
        assert found.pop("threads") <= 1024
        assert found.pop("vector_loads") or label in NARROW_READERS, label
        assert found.pop("to_fp8", []) == ["rn.satfinite.e4m3x2.f32"] * (label in _TO_FP8), label
        assert found == {"spilled": 0, "fused": 0}, label
