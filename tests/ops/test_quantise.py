import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torchao.quantization import Float8Tensor, PerRow, PerTensor

from ditfuse.ops.norm import Norm
from ditfuse.ops.quantise import QUANTISE, QuantiseCall
from ditfuse.ops.row.call import MODULATE, RESIDUAL_MODULATE, row_fields
from ditfuse.ops.row.quantising import MODULATE_QUANTISE, RESIDUAL_QUANTISE
from ditfuse.runtime.choice import backend
from ditfuse.runtime.step import counting
from tests.support.bits import assert_agree, assert_same_bits, on_reference
from tests.support.tensors import DTYPES, ROW_LAYOUTS, SEEDS, VALUES, laid_out, values

pytestmark = pytest.mark.skipif(
    torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 9), reason="needs fp8"
)


def quantised(x, per_row, least=None, most=None, up=None, before=None):
    return QUANTISE((x, per_row, least or 0.0, most or math.inf, up, before), (None, None))


def by_torchao(x, per_row, least=None, most=None):
    granularity = PerRow() if per_row else PerTensor()
    y = Float8Tensor.from_hp(x, granularity=granularity, hp_value_lb=least, hp_value_ub=most)
    return y.qdata.flatten(0, -2), y.scale.reshape(-1, 1)


@pytest.mark.parametrize("per_row", [True, False], ids=["row", "tensor"])
@pytest.mark.parametrize("bounds", [(None, None), (1e-12, 1.5)])
@pytest.mark.each_triton
def test_matches_torch_as_torchao_runs_it(device, dtype, per_row, bounds):
    if (device, dtype) == ("cpu", torch.float32):
        pytest.skip("a CPU divides by 448, where CUDA multiplies by its reciprocal")
    x = values((2, 3, 1100), dtype, device, "outlier channels") / 100
    x[0, 1] = 0
    assert_agree(lambda: quantised(x, per_row, *bounds), lambda: by_torchao(x, per_row, *bounds))


@given(
    shape=st.tuples(st.integers(1, 3), st.integers(1, 3), st.sampled_from([1, 16, 50, 1040])),
    per_row=st.booleans(),
    scale=st.sampled_from([1.0, 1e-38, 1e-20, 1e25]),
    element=DTYPES,
    kind=VALUES,
    layout=ROW_LAYOUTS,
    seed=SEEDS,
)
@pytest.mark.each_triton
def test_any_shape(device, shape, per_row, scale, element, kind, layout, seed):
    torch.manual_seed(seed)
    x = laid_out(values(shape, element, device, kind) * scale, layout)
    assert_agree(lambda: quantised(x, per_row))


@pytest.mark.parametrize(("leading", "width"), [(0, 1100), (48, 4200), (3072, 9216)])
@pytest.mark.each_triton
def test_swiglu_after_other_columns(device, dtype, leading, width):
    whole = values((2, 2, leading + 2 * width), dtype, device, "outlier channels")
    whole[0, 1] = 0
    before, gate, up = whole.split([leading, width, width], -1)
    call = QuantiseCall(gate, True, 0.0, math.inf)
    assert_agree(
        lambda: quantised(gate, True, up=up, before=before if leading else None),
        lambda: call._replace(x=torch.cat([before, F.silu(gate) * up], -1)).reference(),
    )
    with pytest.raises(ValueError, match="up is"):
        quantised(gate, True, up=up[:1])


@pytest.mark.parametrize("width", [40, 1536, 3072])
@pytest.mark.parametrize("kind", ["layer", "rms"])
@pytest.mark.parametrize("after_residual", [False, True], ids=["norm", "residual"])
@pytest.mark.each_triton
def test_as_a_norms_last_stage(device, dtype, width, kind, after_residual):
    x, update = (values((2, 9, width), dtype, device, "outlier channels") for _ in range(2))
    scale, shift = (torch.randn(2, 1, width, dtype=dtype, device=device) for _ in range(2))
    scale[1], shift[1] = -1, shift[1] * 1e-25  # Such rows need true divisions, or are all zeros.
    update = update if after_residual else None
    call = row_fields(x, update=update, norm=Norm(kind), scale=scale, shift=shift, as_eager=True)
    whole, first = (
        (RESIDUAL_QUANTISE, RESIDUAL_MODULATE) if after_residual else (MODULATE_QUANTISE, MODULATE)
    )

    def in_turn():
        results = first(call, first.no_outs)
        return results + quantised(results[-1], True)

    with counting() as tally, backend("triton"):
        got = whole(call, whole.no_outs)
    assert tally.fused == 1
    assert_same_bits(got, on_reference(in_turn))
    assert_same_bits(got, on_reference(lambda: whole(call, whole.no_outs)))


@pytest.mark.gpu
@pytest.mark.parametrize("per_row", [True, False], ids=["row", "tensor"])
def test_every_bf16_value_at_many_scales(per_row):
    x = torch.arange(-(2**15), 2**15, device="cuda").short().view(torch.bfloat16)
    peaks = x[x.isfinite() & (x > 0)][::17, None]
    x = torch.where(x.abs() <= peaks, x, peaks)
    for part in [x] if per_row else x[::40].split(1):
        assert_agree(lambda x=part: quantised(x, per_row), lambda x=part: by_torchao(x, per_row))
