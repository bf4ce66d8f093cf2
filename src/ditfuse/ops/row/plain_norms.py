"""`layer_norm` and `rms_norm`: the norms on their own."""

from torch import Tensor

from ditfuse.ops.row.call import NORM, RowCall


def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`(x - mean) / sqrt(variance + eps) * weight + bias` over the last axis.

    Computed in fp32 and rounded once, as `F.layer_norm`. For other roundings pass a `Norm` to
    `modulate`, with `scale=None`.
    """
    call = RowCall(x, weight=weight, bias=bias, kind="layer", eps=eps, rounding="output")
    return NORM(call, (out,))[0]


def rms_norm(
    x: Tensor, weight: Tensor | None = None, eps: float = 1e-6, *, out: Tensor | None = None
) -> Tensor:
    """`x / sqrt(mean(x²) + eps) * weight` over the last axis.

    Computed in fp32 and rounded once, as `F.rms_norm`. For a bias or other roundings pass a `Norm`
    to `modulate`, with `scale=None`.
    """
    return NORM(RowCall(x, weight=weight, kind="rms", eps=eps, rounding="output"), (out,))[0]
