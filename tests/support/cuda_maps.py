"""The part of the model of CUDA's arithmetic (`cuda_order.py`) that covers feature maps."""

import functools

import numpy as np
import torch
import torch.nn.functional as F

from ditfuse.ops.channel import axes
from ditfuse.ops.channel.position_norms import channel_tree
from tests.support.cuda_order import MODELLED, MODELS, add, f32, fma, numpy, thread_elements, tree


def _merge(lower, upper):
    (mean_b, q_b, n_b), (mean_a, q_a, n_a) = lower, upper
    share, gap = n_a / (n_a + n_b), mean_a - mean_b
    merged = fma(gap, share, mean_b), fma(gap * gap * n_b, share, q_a + q_b), n_a + n_b
    return [np.where(n_a == 0, b, both) for b, both in zip(lower, merged)]


def group_statistics(rows, eps, threads, vector, one_by_one):
    mean = q = n = np.zeros((len(rows), threads), f32)
    for value, present in thread_elements(rows, threads, vector):
        gap = value - mean
        new_mean = mean + gap / (n + 1)
        q = np.where(present, fma(gap, value - new_mean, q), q)
        mean, n = np.where(present, new_mean, mean), n + present.astype(f32)
    if one_by_one:
        mean, q, n = functools.reduce(_merge, zip(*(v.T[..., None] for v in (mean, q, n))))
    else:
        mean, q, n = tree([mean, q, n], _merge, 32)
    return mean, f32(1) / np.sqrt(q / n + f32(eps))


def _group_norm(x, groups, weight=None, bias=None, eps=1e-5):
    order, (batch, channels) = MODELLED["group"], x.shape[:2]
    last, width = order.channels_last and axes.looks_channels_last(x), channels // groups
    grouped = x.reshape(batch, groups, width, -1)
    rows = numpy(grouped.mT if last else grouped).reshape(batch * groups, -1)
    size, vector = rows.shape[1], 16 // x.element_size()
    narrow = last and width <= 2 and size >= 512 and groups >= 4
    aligned = x.data_ptr() % 16 == 0 or not x.is_contiguous()
    vector = vector if order.vectors and aligned and not last and size % vector == 0 else 1
    threads, eps = (
        64 if narrow else 512 if size >= 512 else 32,
        torch.tensor(eps).to(x.dtype).item(),
    )
    statistics = [torch.from_numpy(v) for v in group_statistics(rows, eps, threads, vector, narrow)]
    statistics = [v.to(x.dtype) if order.rounds_statistics else v for v in statistics]
    mean, scale = (numpy(v).reshape(batch, groups, 1, 1) for v in statistics)
    if weight is None and bias is None and not last:
        y = (numpy(grouped) - mean) * scale
    else:
        a = scale if weight is None else scale * numpy(weight).reshape(groups, width, 1)
        offset = f32(0) if bias is None else numpy(bias).reshape(groups, width, 1)
        y = fma(a, numpy(grouped), -a * mean + offset)
    y = torch.from_numpy(y).reshape(x.shape).to(x.dtype)
    layout = (axes.channels_last if last else axes.planar)(x.dim())
    return axes.arranged(y, layout), *(v.view(batch, groups) for v in statistics)


def _over_channels(x, step):
    """Adds up each position's channels by `step(sum, value)`. A GPU checks the tree's shape."""
    shape = channel_tree(x.shape, axes.axes_of(x.stride()), x.element_size())
    rows = numpy(x.movedim(1, -1)).reshape(-1, x.shape[1])
    if isinstance(shape, str):
        total = functools.reduce(step, rows.T, f32(0))
    else:
        sums = np.zeros((max(shape.vector, 4), len(rows), shape.lanes), f32)
        for turn, (value, present) in enumerate(thread_elements(rows, shape.lanes, shape.vector)):
            sums[turn % len(sums)] = step(sums[turn % len(sums)], np.where(present, value, f32(0)))
        (total,) = tree([functools.reduce(np.add, sums)], add, shape.group)
    return total.reshape(len(x), 1, *x.shape[2:])


def _vector_norm(x, dim=None, keepdim=False, dtype=None):
    if (dim, keepdim, x.dtype) != (1, True, torch.float32):
        return NotImplemented
    return torch.from_numpy(np.sqrt(_over_channels(x, lambda total, v: fma(v, v, total))))


def _normalize(x, p=2.0, dim=1, eps=1e-12, out=None):
    length = _vector_norm(x, dim, True)
    return length if length is NotImplemented else x / length.clamp_min(eps).expand_as(x)


def _mean(x, dim=None, keepdim=False, dtype=None):
    if (dim, keepdim) != (1, True) or x.dtype == torch.float64:
        return NotImplemented
    factor = f32(x.numel() // x.shape[1]) / f32(x.numel())
    return torch.from_numpy(_over_channels(x, np.add) * factor).to(dtype or x.dtype)


_row_mean = MODELS[torch.Tensor.mean]


def _last_mean(x, *dims, keepdim=False, **others):
    """A map whose channels have been moved to the last axis is added up as it lies in memory."""
    is_map = x.dim() > 2 and x.dtype == torch.float32 and x.stride(-1) > 1 and x.shape[-1] > 1
    if is_map and (dims, keepdim, others) == ((-1,), True, {}):
        return _mean(x.movedim(-1, 1), 1, True).movedim(1, -1)
    return _row_mean(x, *dims, keepdim=keepdim, **others)


def _convolution(function, x, weight, bias=None, *options, **named):
    """As cuDNN's usually does, it has the same bits in either layout, and adds its bias apart."""
    if x.dtype != weight.dtype or x.dim() != weight.dim():
        return NotImplemented
    y = function(x.double().contiguous(), weight.double().contiguous(), None, *options, **named)
    last = axes.looks_channels_last(x) or axes.looks_channels_last(weight)
    y = axes.arranged(y.to(x.dtype), (axes.channels_last if last else axes.planar)(x.dim()))
    return y if bias is None else y.add_(bias.view(-1, *[1] * (y.dim() - 2)))


MODELS.update(
    {
        F.group_norm: lambda *args, **kwargs: _group_norm(*args, **kwargs)[0],
        torch.native_group_norm: lambda x, w, b, n, c, hw, groups, eps: _group_norm(
            x, groups, w, b, eps
        ),
        torch.linalg.vector_norm: _vector_norm,
        F.normalize: _normalize,
        torch.mean: _mean,
        torch.Tensor.mean: _last_mean,
        F.conv2d: functools.partial(_convolution, F.conv2d),
        F.conv3d: functools.partial(_convolution, F.conv3d),
    }
)
