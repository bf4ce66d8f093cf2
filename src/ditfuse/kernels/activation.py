"""The activation template: activate, multiply."""

import triton
import triton.language as tl

from ditfuse.kernels.stages.activations import activate
from ditfuse.kernels.stages.addressing import load, locate, store
from ditfuse.kernels.stages.arithmetic import multiply


@triton.jit
def activation_kernel(
    gate: tl.tuple,
    up: "tl.tuple | None",
    out: tl.tuple,
    extent: tl.tuple,
    second_half: "tl.tensor | None",
    FUNCTION: tl.constexpr,
    ERF: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    tile = locate(extent, ROWS, COLUMNS, VECTOR)
    if second_half is not None:
        up = (gate[0] + second_half, gate[1])
    x = load(gate, tile)
    if up is not None:
        up = load(up, tile)
    y = activate(x, FUNCTION, ERF).to(out[0].dtype.element_ty)
    if up is not None:
        y = multiply(y, up)
    store(out, tile, y)
