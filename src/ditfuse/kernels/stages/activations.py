"""Activation functions, with the bits of PyTorch's CUDA kernels.

tanh and erf use CUDA 13's coefficients. Triton's bundled math library is older: its erf gives other
bits, and its tanh branches for each element. ERF holds the coefficients of this PyTorch's erf.
"""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from ditfuse.kernels.stages.arithmetic import (
    add,
    divide,
    fma,
    multiply,
    plus,
    rough_reciprocal,
    times,
)

TANH_NEAR = tl.constexpr((0.015739683, -0.052303962, 0.13315298, -0.33332768, 0.0))


@triton.jit
def _polynomial(x: tl.tensor, COEFFICIENTS: tl.constexpr, TERMS: tl.constexpr) -> tl.tensor:
    total = tl.full(x.shape, COEFFICIENTS[0], tl.float32)
    for term in tl.static_range(1, TERMS):
        total = fma(total, x, COEFFICIENTS[term])
    return total


@triton.jit
def _with_sign(magnitude: tl.tensor, source: tl.tensor) -> tl.tensor:
    sign = source.to(tl.int32, bitcast=True) & -(2**31)
    return (magnitude.to(tl.int32, bitcast=True) | sign).to(tl.float32, bitcast=True)


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    size = tl.abs(x)
    near = tl.fma(_polynomial(x * x, TANH_NEAR, 5), x, x)
    far = fma(rough_reciprocal(tl.exp2(size * 2.88539) + 1.0), -2.0, 1.0)
    return tl.where(size >= 0.6, _with_sign(far, x), near)


@triton.jit
def _erf(x: tl.tensor, ERF: tl.constexpr) -> tl.tensor:
    size = tl.abs(x)
    near = tl.fma(_polynomial(x * x, tl.constexpr(ERF.near), 7), x, x)
    far = 1.0 - tl.exp2(
        tl.fma(_polynomial(size, tl.constexpr(ERF.far), 7), size * -1.0, size * -1.0)
    )
    return tl.where(size >= ERF.threshold, _with_sign(far, x), near)


@triton.jit
def _gelu_in_steps(x: tl.tensor, base: tl.tensor) -> tl.tensor:
    """`base` is x in the dtype in which it is cubed."""
    inner = times(add(x, times(base * base * base, 0.044715)), 0.7978845608028654)
    return multiply(times(x, 0.5), plus(_tanh(inner.to(tl.float32)).to(base.dtype), 1.0))


@triton.jit
def _sigmoid(z: tl.tensor) -> tl.tensor:
    return divide(tl.full(z.shape, 1.0, tl.float32), 1.0 + libdevice.exp(z * -1.0))


@triton.jit
def _silu_of_16_bits(z: tl.tensor) -> tl.tensor:
    """In half the steps of `divide`, and without its branch (docs/arithmetic.md)."""
    a, b = z * 0.25, fma(libdevice.exp(z * -1.0), 0.25, 0.25)
    reciprocal = rough_reciprocal(b)
    rough = a * reciprocal
    refined = fma(fma(b, rough, a * -1.0), reciprocal * -1.0, rough)
    return tl.where(refined == refined, refined, rough)  # An infinity has no remainder.


@triton.jit
def _gelu_tanh(z: tl.tensor) -> tl.tensor:
    return _tanh(0.7978845608028654 * fma(0.044715, z * z * z, z))


@triton.jit
def activate(x: tl.tensor, FUNCTION: tl.constexpr, ERF: tl.constexpr) -> tl.tensor:
    """The result is for the caller to round."""
    z = x.to(tl.float32)
    if FUNCTION == "silu" and x.dtype.primitive_bitwidth == 16:
        return _silu_of_16_bits(z)
    elif FUNCTION == "silu":
        return divide(z, 1.0 + libdevice.exp(z * -1.0))
    elif FUNCTION == "sigmoid":
        return _sigmoid(z)
    elif FUNCTION == "gelu_tanh":
        return 0.5 * z * (1.0 + _gelu_tanh(z))
    elif FUNCTION == "gelu_in_steps":
        return _gelu_in_steps(x, x)
    elif FUNCTION == "gelu_in_wide_steps":
        return _gelu_in_steps(x, z)
    elif FUNCTION == "quick_gelu":
        return multiply(x, _sigmoid(times(x, 1.702).to(tl.float32)).to(x.dtype))
    else:
        tl.static_assert(FUNCTION == "gelu_erf", "unknown activation")
        return z * 0.5 * (1.0 + _erf(z * 0.7071067811865476, ERF))


@triton.jit
def activation_gradient(
    dy: tl.tensor, x: tl.tensor, FUNCTION: tl.constexpr, ERF: tl.constexpr
) -> tl.tensor:
    """The derivative of `activate`, for the caller to round."""
    z, g = x.to(tl.float32), dy.to(tl.float32)
    if FUNCTION == "silu":
        s = _sigmoid(z)
        return g * s * fma(z, 1.0 - s, 1.0)
    elif FUNCTION == "sigmoid":
        y = _sigmoid(z).to(x.dtype)
        return dy * plus(y * -1.0, 1.0) * y
    elif FUNCTION == "gelu_tanh":
        t = _gelu_tanh(z)
        slope = 0.7978845608028654 * fma(z * z, 0.13414499, 1.0)
        return g * fma(1.0 + t, 0.5, slope * (0.5 * z * fma(t * -1.0, t, 1.0)))
    else:
        tl.static_assert(FUNCTION == "gelu_erf", "unknown activation")
        density = libdevice.exp(z * -0.5 * z) * 0.3989423
        return g * fma(1.0 + _erf(z * 0.7071067811865476, ERF), 0.5, z * density)
