"""A call of the channel template, on feature maps `[B, C, *]`."""

from collections.abc import Sequence

from torch import Tensor

from ditfuse.ops.channel import axes
from ditfuse.ops.channel.fields import ChannelFields
from ditfuse.ops.channel.plan import plan_channels
from ditfuse.runtime.call import Outs, Plan
from ditfuse.runtime.operator import Operator


class ChannelCall(ChannelFields):
    __slots__ = ()

    def plan(self, outs: Sequence[Tensor]) -> Plan | str:
        plan = plan_channels(self, outs)
        if isinstance(plan, str) or not self.norm:
            return plan
        if self.norm != "group" and self.statistic is None:
            return plan._replace(in_parts=_around_the_reduction)
        is_doubted = plan.doubts or self.statistic is not None
        return plan._replace(in_parts=_around_the_norm if is_doubted else _sum_first)


def _summed(call: ChannelCall, outs: Outs) -> tuple[list[Tensor], ChannelCall]:
    """The results up to the sum, and the rest of the call, on that sum as its norm reads it."""
    x, layout = call.x, call.read_axes
    if any(term is not None for term in call[1:4]) or not axes.is_dense(
        x.shape, x.stride(), layout
    ):
        (x,) = CHANNEL(ChannelCall(*call[:4], out_axes=layout), (None,))
    first = []
    if call.keeps_sum:
        first = CHANNEL(ChannelCall(x, out_axes=axes.axes_of(call.x.stride())), outs[:1])
    terms = {"x": x, "bias": None, "residual": None, "residual_bias": None, "keeps_sum": False}
    return first, call._replace(**terms, norm_axes=layout, out_axes=call.out_axes or layout)  # type: ignore[arg-type]


def _sum_first(call: ChannelCall, outs: Outs) -> list[Tensor]:
    """A group's statistics are read from memory, in PyTorch's layout."""
    first, rest = _summed(call, outs)
    return first + run(rest, outs[call.keeps_sum :])


def _around_the_reduction(call: ChannelCall, outs: Outs) -> list[Tensor]:
    """PyTorch reduces a copy of the sum that is laid out as stock's, and a kernel does the rest."""
    copying = ChannelCall(*call[:4], out_axes=call.read_axes, dtype=call.reduced_dtype)
    statistic = call.reduced(CHANNEL(copying, (None,))[0])
    return run(call._replace(statistic=statistic), outs)


def _around_the_norm(call: ChannelCall, outs: Outs) -> list[Tensor]:
    """PyTorch normalises, and kernels do the rest."""
    first, rest = _summed(call, outs)
    dtype = rest.dtype or rest.x.dtype
    done = {"weight": None, "shift": None, "statistic": None, "norm": ""}
    rest = rest._replace(x=rest.normalise(rest.x), dtype=dtype, **done)  # type: ignore[arg-type]
    return first + run(rest, outs[call.keeps_sum :])


def run(call: ChannelCall, outs: Outs) -> list[Tensor]:
    """`outs` has a place for the sum and for the tail, if those are asked for."""
    return (CHANNEL if len(outs) == 1 else CHANNEL_WITH_SUM)(call, outs)


CHANNEL = Operator("channel", ChannelCall)
CHANNEL_WITH_SUM = Operator("channel_with_sum", ChannelCall, results=3)
GROUP_NORM = Operator("group_norm", ChannelCall)
