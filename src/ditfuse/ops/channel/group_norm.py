"""The public group norm."""

from torch import Tensor

from ditfuse.ops.channel.call import GROUP_NORM, ChannelCall


def group_norm(
    x: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`F.group_norm` for `[B, C, *]`, and then `F.silu` if `activation` is `"silu"`.

    The result has the memory format that `F.group_norm` gives it. `out` may have any other.
    """
    if activation not in (None, "silu"):
        raise ValueError(f"activation is {activation!r}; expected None or 'silu'")
    call = ChannelCall(
        x,
        weight=weight,
        shift=bias,
        norm="group",
        groups=num_groups,
        eps=eps,
        activation=activation or "",
    )
    return GROUP_NORM(call, (out,))[0]
