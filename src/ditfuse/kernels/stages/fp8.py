"""Dynamic quantisation: the peak of a row sets its scale, and the scaled values are cast to fp8."""

import triton
import triton.language as tl

from ditfuse.kernels.stages.arithmetic import divide, quick_divide, to_fp8

FP8_MAX = tl.constexpr(448.0)


@triton.jit
def magnitude_bits(values: tl.tensor) -> tl.tensor:
    """Among integers, a NaN is the largest of all."""
    return values.to(tl.float32).to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def scale_for(peak_bits: tl.tensor, bounds: "tl.tuple | None", DTYPE: tl.constexpr) -> tl.tuple:
    """Each row's scale, and whether `quick_divide` serves for all of them."""
    peak = peak_bits.to(tl.float32, bitcast=True)
    bounded = peak
    if bounds is not None:
        bounded = tl.where(peak < bounds[0], bounds[0], peak)
        bounded = tl.where(bounded > bounds[1], bounds[1], bounded).to(DTYPE).to(tl.float32)
    scale = (bounded * (1.0 / FP8_MAX)).to(DTYPE).to(tl.float32)
    # A value too small for `quick_divide` becomes a zero of the right sign either way.
    usual = (scale >= 2.0**-60) & (scale <= 2.0**60) & (peak <= 2.0**60)
    return scale, tl.min(usual.to(tl.int32)) == 1


@triton.jit
def scaled(values: tl.tensor, scale: tl.tensor, quick: tl.tensor) -> tl.tensor:
    if quick:
        y = to_fp8(quick_divide(values.to(tl.float32), scale))
    else:
        y = to_fp8(divide(values.to(tl.float32), scale))
    return y
