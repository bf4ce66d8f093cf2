"""The activation template: activate, multiply, join. With a gradient, it runs backwards."""

import triton
import triton.language as tl

from ditfuse.kernels.stages.activations import activate, activation_gradient
from ditfuse.kernels.stages.addressing import load, locate, store
from ditfuse.kernels.stages.arithmetic import multiply, plus


@triton.jit
def activation_kernel(
    gate: tl.tuple,
    up: "tl.tuple | None",
    before: "tl.tuple | None",
    dy: "tl.tuple | None",
    out: tl.tuple,
    up_out: "tl.tuple | None",
    extent: tl.tuple,
    second_half: "tl.tensor | None",
    lead: "tl.tensor | None",
    UP_FIRST: tl.constexpr,
    FUNCTION: tl.constexpr,
    ERF: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """`before` has `lead` columns, which are no more than the gate's."""
    tile = locate(extent, ROWS, COLUMNS, VECTOR)
    if UP_FIRST:
        gate, up = (gate[0] + second_half, gate[1]), gate
    elif second_half is not None:
        up = (gate[0] + second_half, gate[1])
    x = load(gate, tile)
    if up is not None:
        up = load(up, tile)
    if before is not None:
        leading = (tile[0], tile[1], tile[3] & (tile[1] < lead))
        store(out, leading, load(before, leading))
        out = (out[0] + lead * out[1][len(tile[0])], out[1])
    y = activate(x, FUNCTION, ERF).to(out[0].dtype.element_ty)
    if dy is None:
        store(out, tile, y if up is None else multiply(y, up))
    else:
        gradient = load(dy, tile)
        dx = activation_gradient(gradient if up is None else gradient * up, x, FUNCTION, ERF)
        if second_half is not None:  # Autograd pads each slice with zeros, and adds the two.
            store(out, tile, plus(dx.to(x.dtype), 0.0))
            store((out[0] + extent[2], out[1]), tile, plus(gradient * y, 0.0))
        else:
            store(out, tile, dx)
            if up is not None:
                store(up_out, tile, gradient * y)
