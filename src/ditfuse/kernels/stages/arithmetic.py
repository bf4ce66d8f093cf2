"""Arithmetic that rounds where PyTorch's type promotion does.

One 16-bit sum or product equals the fp32 one rounded to 16 bits, so values keep their own dtype and
the GPU's packed instructions do the work. Kernels are compiled with multiply-add fusion off.
"""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

# On Blackwell, the assembler of Triton 3.6 fuses a packed fp32 product into a packed sum, although
# fusion is off. A sum that is written in assembly stays unpacked, and is left alone.
_FUSES_PACKED_SUMS = tl.constexpr(
    triton.__version__.startswith("3.6.") and not triton.knobs.runtime.interpret
)


@triton.jit
def _add_fp32(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    if _FUSES_PACKED_SUMS and cuda_capability_geq(10):
        a, b = tl.broadcast(a, b)
        return tl.inline_asm_elementwise(
            "add.rn.f32 $0, $1, $2;", "=r,r,r", [a, b], tl.float32, is_pure=True, pack=1
        )
    else:
        return a + b


@triton.jit
def add(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """a + b. Any sum that takes a product must use this, so that the product is rounded first."""
    if a.dtype == b.dtype and a.dtype != tl.float32:
        return a + b
    else:
        return _add_fp32(a.to(tl.float32), b.to(tl.float32))


@triton.jit
def multiply(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    if a.dtype == b.dtype:
        return a * b
    else:
        return a.to(tl.float32) * b.to(tl.float32)


@triton.jit
def times(x: tl.tensor, number: tl.tensor) -> tl.tensor:
    """x times a Python number, which PyTorch keeps in fp32."""
    return (x.to(tl.float32) * number).to(x.dtype)


@triton.jit
def plus(x: tl.tensor, number: tl.tensor) -> tl.tensor:
    return _add_fp32(x.to(tl.float32), tl.cast(number, tl.float32)).to(x.dtype)


@triton.jit
def fma(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """a·b + c with one rounding. Unlike `tl.fma`, it broadcasts and takes numbers."""
    a, b = tl.broadcast(tl.cast(a, tl.float32), tl.cast(b, tl.float32))
    a, c = tl.broadcast(a, tl.cast(c, tl.float32))
    a, b = tl.broadcast(a, b)
    return tl.fma(a, b, c)


@triton.jit
def divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """IEEE division; `/` is approximate."""
    a, b = tl.broadcast(tl.cast(a, tl.float32), tl.cast(b, tl.float32))
    return tl.div_rn(a, b)


@triton.jit
def rsqrt(x: tl.tensor) -> tl.tensor:
    """CUDA's rsqrtf. `tl.rsqrt` is the same instruction but flushes subnormal input."""
    subnormal = x < 2.0**-126
    root = tl.rsqrt(tl.where(subnormal, x * 2.0**24, x))
    return tl.where(subnormal, root * 2.0**12, root)
