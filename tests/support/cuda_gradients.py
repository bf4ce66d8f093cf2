"""The part of the model of CUDA's arithmetic (`cuda_order.py`) that covers backward passes.

A modelled value takes the place of the CPU's own, and autograd goes on as it would. Only where a
CUDA kernel has another formula or order does the input get its gradient from here.
"""

import functools

import numpy as np
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map_only

from tests.support import cuda_order as order
from tests.support.cuda_order import MODELLED, add, f32, fma, like, numpy, rows, thread_elements


def _lane_sum(a, factor):
    total = np.zeros((len(a), 128), f32)
    for value, present in thread_elements(a, 128, 4):
        total = np.where(present, fma(value, factor, total), total)
    return order.tree([total], add, 32)[0]


def _norm(centred, dy, x, shape, weight=None, *rest, eps=None, bias=None):
    c, dy, width = rows(x), rows(dy), f32(x.shape[-1])
    eps = rest[centred] if len(rest) > centred else eps
    if centred:
        mean, r = order.layer_norm_statistics(c, 1e-5 if eps is None else eps, MODELLED["merge"])
        c = c - mean
    else:
        r = order.rms_norm_scale(c, np.finfo(f32).eps if eps is None else eps)
    w = f32(1) if weight is None else numpy(weight)
    dx = fma(width * w, dy, -(c * r * _lane_sum(dy * w * c, r)))
    return like((dx - _lane_sum(dy * w, 1) if centred else dx) * (f32(1) / width * r), x)


def _silu(dy, x):
    s = 1 / (1 + np.exp(-x))
    return dy * s * fma(x, 1 - s, 1)


def _gelu(dy, x, approximate="none"):
    if approximate == "tanh":
        t = order.tanh(f32(0.79788458) * fma(0.044715, x * x * x, x))
        p = f32(0.79788458) * fma(x * x, f32(3) * f32(0.044715), 1) * (x / 2 * fma(-t, t, 1))
    else:
        t, p = order.erf(x * f32(0.70710678)), x * (np.exp(-x / 2 * x) * f32(0.39894228))
    return dy * fma(1 + t, 0.5, p)


def _mapped(formula, dy, x, *options, inplace=False, **named):
    """With the strides of an elementwise result."""
    return (dy * x).copy_(like(formula(numpy(dy), numpy(x), *options, **named), x))


def _sigmoid(dy, x):
    y = order.MODELS[torch.sigmoid](x)
    return dy * (1 - y) * y


GRADIENTS = {
    F.layer_norm: functools.partial(_norm, True),
    torch.layer_norm: functools.partial(_norm, True),
    F.rms_norm: functools.partial(_norm, False),
    F.silu: functools.partial(_mapped, _silu),
    F.gelu: functools.partial(_mapped, _gelu),
    torch.sigmoid: _sigmoid,
    torch.Tensor.mean: lambda dy, x, *_, **__: (
        dy.reshape(*x.shape[:-1], 1).expand(x.shape) * float(f32(1) / f32(x.shape[-1]))
    ),
    torch.Tensor.mul: lambda dy, x, other: order.MODELS[torch.Tensor.mul](dy, other.conj()),
}
"""For each function, the gradient of its first argument."""


class _Modelled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value, gradient, real, x):
        ctx.gradient = gradient
        ctx.save_for_backward(x)
        return value[0]

    @staticmethod
    def backward(ctx, dy):
        (x,) = ctx.saved_tensors
        with np.errstate(all="ignore"), torch._C.DisableTorchFunction():
            dx = ctx.gradient(dy, x) if ctx.needs_input_grad[3] else None
        return None, None, dy.contiguous() if ctx.gradient else dy, dx  # As CUDA's norms read it.


class _Broadcast(torch.autograd.Function):
    @staticmethod
    def forward(ctx, column, shape):
        return column.expand(shape)

    @staticmethod
    def backward(ctx, dy):
        total = torch.from_numpy(order.plain_sum(rows(dy))).view(*dy.shape[:-1], 1)
        return total if dy.stride(-1) == 1 else dy.sum(-1, keepdim=True), None


def differentiable(function, model, args, kwargs):
    """The model's result for arguments that need gradients."""
    x, *others = args
    if function is torch.Tensor.mul and "Rsqrt" in type(getattr(others[0], "grad_fn", 0)).__name__:
        wide = others[0].dtype == torch.float32 and others[0].shape[:-1] == x.shape[:-1]
        return x * _Broadcast.apply(others[0], x.shape) if wide else NotImplemented
    if function is F.rms_norm and getattr(kwargs.get("weight"), "dtype", x.dtype) != x.dtype:
        with order.CudaArithmetic():
            return order.mixed_rms_norm(x, kwargs["weight"], kwargs["eps"])
    in_place = function.__name__.endswith("_") or kwargs.get("inplace")
    with torch.no_grad():
        value = model(x.clone() if in_place else x, *others, **kwargs)
    if value is NotImplemented:
        return value
    if in_place:
        function(*args, **kwargs).data.copy_(value)
        return x
    if function not in GRADIENTS:
        return _Modelled.apply([value.detach()], None, function(*args, **kwargs), None)
    constants, named = tree_map_only(torch.Tensor, torch.Tensor.detach, (others, kwargs))

    def gradient(dy, x):
        return GRADIENTS[function](dy, x, *constants, **named)

    return _Modelled.apply([value.detach()], gradient, function(x.detach(), *others, **kwargs), x)


order.CudaArithmetic.differentiable = staticmethod(differentiable)
