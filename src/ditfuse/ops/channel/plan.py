"""Plans the launches of the channel template."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ditfuse.ops import checks
from ditfuse.ops.channel import axes, geometry, groups
from ditfuse.ops.channel.fields import ChannelFields
from ditfuse.ops.channel.position_norms import ChannelNorm, plan_position_norm
from ditfuse.ops.reduction import mean_factor
from ditfuse.runtime.call import Plan, Shape, tensors_of
from ditfuse.runtime.evidence import ENOUGH
from ditfuse.runtime.launch import Integer, Launch, Launches, Operand, Pointer, vectored
from ditfuse.runtime.trial import congruent


def plan_channels(call: ChannelFields, outs: Sequence[Tensor]) -> Plan | str:
    x = call.x
    if reason := checks.dtype_reason(call):
        return reason
    if x.dim() > 5:
        return "the kernels take maps of at most three axes of positions"
    if call.norm == "group":
        return _plan_group_norm(call, outs)
    if not call.norm:
        return Plan(_launch(call, outs, None), elementwise=True, resizings=_resizings)
    if call.statistic is not None:
        return Plan(_launch(call, outs, ChannelNorm(call.norm)), resizings=_resizings)
    stage, doubt = plan_position_norm(call.norm, x.shape, call.read_axes, x.dtype)
    return Plan(_launch(call, outs, stage) if stage else None, (doubt,), resizings=_resizings)


def _plan_group_norm(call: ChannelFields, outs: Sequence[Tensor]) -> Plan | str:
    x, layout = call.x, call.read_axes
    samples, channels = x.shape[0] * (x.shape[2] if call.per_frame else 1), x.shape[1]
    size = x.numel() // (samples * call.groups)
    if channels == 1 or x.numel() == samples * channels:
        return "PyTorch has other formulas for a single channel or position"
    if size >= 2**33 or samples * call.groups >= 2**21:
        return "the groups are too large or too many for the kernels"
    pending = call.keeps_sum or any(term is not None for term in call[1:4])
    if pending or not axes.is_dense(x.shape, x.stride(), layout):
        return Plan(None)

    last = layout[-1] == 1
    centred = call.weight is None and call.shift is None and not last
    statistics = groups.plan_statistics(
        x, call.weight, call.shift, samples, call.groups, call.eps, last, centred
    )
    frame = channels if call.per_frame else 0
    strides = (vectored(samples // len(x) * channels, 4), vectored(frame, 4), 0, 0, 1, 0)
    coefficients: Operand = (Pointer(torch.float32, True), strides)
    apply = _launch(call, outs, ChannelNorm("group", centred=centred), coefficients)
    after = 1 + (call.weight is not None) + (call.shift is not None)
    places = (
        0,
        groups.SCALES,
        groups.SHIFTS,
        *range(after, after + 1 + (call.history is not None) + bool(call.tail)),
    )
    return Plan(
        Launches([*statistics.steps, (apply, places)], statistics.scratch),
        (groups.statistics_probe(channels // call.groups, size, last),),
        resizings=_resizings,
    )


def _launch(
    call: ChannelFields,
    outs: Sequence[Tensor],
    norm: ChannelNorm | None,
    coefficients: Operand | None = None,
) -> Launch:
    from ditfuse.kernels.channel import channel_kernel

    x, out, (left, _, top, _, front, back) = call.x, outs[-1], call.pads
    _, channels, frames, height, width = geometry.five(x.shape, 1)
    sum_out = outs[0] if call.keeps_sum else None
    tail_out = outs[-2] if call.tail else None
    maps = [t for t in (x, call.residual, call.history, sum_out, tail_out, out) if t is not None]
    flat = not (any(call.pads[:4]) or call.doubles_space) and all(
        geometry.has_even_rows(t) for t in (*maps, call.statistic) if t is not None
    )

    def as_map(tensor: Tensor | None) -> Operand | None:
        return None if tensor is None else geometry.map_operand(tensor, flat)

    def as_parameter(tensor: Tensor | None) -> Operand | None:
        return None if tensor is None else geometry.parameter_operand(tensor)

    operands = [
        *(as_map(x), as_parameter(call.bias)),
        *(as_map(call.residual), as_parameter(call.residual_bias)),
        *(coefficients or as_parameter(parameter) for parameter in (call.weight, call.shift)),
        *map(as_map, (call.history, call.statistic, sum_out, tail_out, out)),
    ]
    if sums := norm.sums if norm else 0:
        read_bytes = channels * x.element_size() * (1 if call.residual is None else 2)
        tile = geometry.summing_tile(channels, maps, read_bytes, sums)
    else:
        tile = geometry.map_tile(channels, maps, computes=bool(norm or call.activation))
    programs, grid = geometry.grid(out.shape, tile, flat, all_channels=sums > 0)
    space, time = int(call.doubles_space), int(call.doubles_time)
    first_kept = geometry.five(out.shape, 1)[2] - call.tail
    remembered = 0 if call.history is None else call.history.shape[2]
    is_mean = call.norm in ("rms", "rsqrt")
    factor = mean_factor(x.numel() // channels, channels) if is_mean else call.factor
    arguments = (
        grid,
        _integers((frames << time) - time, front, time, remembered, first_kept),
        None if flat else _integers(height << space, top, space),
        None if flat else _integers(width << space, left, space),
        vectored(channels, 8, 32),
        (call.eps, factor),
        norm,
        call.activation,
        call.time_mode if front or back else "replicate",  # Without padding, this has no branch.
        call.space_mode if any(call.pads[:4]) else "replicate",
        *tile,
    )
    return Launch(channel_kernel, programs, geometry.WARPS, operands, arguments)


def _integers(*values: int) -> tuple[Integer, ...]:
    return tuple(Integer(value, 32) for value in values)


def _resized_maps(shape: Sequence[int], elements: int) -> Iterator[list[int]]:
    """A tiny map grows along one axis. Others lose rows and columns, at first frames too."""
    if (size := math.prod(shape)) < ENOUGH:
        for axis in (*range(len(shape) - 1, 1, -1), 0):
            grown = congruent(shape[axis], 2 * shape[axis] * ENOUGH / size)
            yield [*shape[:axis], grown, *shape[axis + 1 :]]
    for most in (2, math.inf):
        batch, channels, frames, height, width = geometry.five(shape, 1)
        batch, frames = int(min(batch, most)), int(min(frames, most))
        positions = elements / (batch * channels * frames)
        width = min(width, congruent(width, positions / min(height, 16)))
        height = min(height, congruent(height, positions / width))
        batch = min(shape[0], max(batch, elements // (channels * frames * height * width)))
        yield [batch, channels, *(frames, height, width)[5 - len(shape) :]]


def _resizings(call: ChannelFields, elements: int) -> Iterator[list[Shape | None]]:
    for shape in _resized_maps(call.x.shape, elements):
        shapes: list[Shape | None] = [
            None if t is None else t.shape if t.dim() == 1 else shape for t in tensors_of(call)
        ]
        if call.history is not None:
            shapes[-2] = [*shape[:2], call.history.shape[2], *shape[3:]]
        if call.statistic is not None:
            shapes[-1] = [shape[0], 1, *shape[2:]]
        yield shapes
