"""A NumPy model of how eager PyTorch computes on CUDA, thread by thread (docs/arithmetic.md).

Under `CudaArithmetic`, PyTorch on the CPU computes that way too. So the interpreter's results can
be compared bit for bit, with the references and with whole stock models.
"""

import functools
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from ditfuse.ops import orders
from tests.support.cuda_autocast import POLICIES, cast

f32 = np.float32
MODELLED = {
    "merge": next(iter(orders.MERGES)),
    "erf": next(iter(orders.ERFS)),
    "group": [*orders.GROUP_ORDERS][-1],
}
"""The orders of the PyTorch that is modelled. The `release` fixture changes them."""


def fma(a, b, c):
    a, b, c = np.broadcast_arrays(*(np.asarray(v, f32).astype(np.float64) for v in (a, b, c)))
    total = a * b + c
    error = np.where(abs(a * b) > abs(c), (a * b - total) + c, (c - total) + a * b)
    sticky = np.isfinite(total) & (error != 0) & (total.view(np.int64) & 1 == 0)
    return np.where(sticky, np.nextafter(total, np.copysign(np.inf, error)), total).astype(f32)


def thread_elements(x, threads, vector):
    """For each step, the element that each thread takes, and which threads have one."""
    for start in range(0, x.shape[1], threads * vector):
        for element in range(vector):
            columns = start + vector * np.arange(threads) + element
            yield x[:, np.minimum(columns, x.shape[1] - 1)], columns < x.shape[1]


def tree(state, merge, group):
    """Merges the lower and upper half of each group of threads until one is left, then groups."""
    state = [v.reshape(len(v), -1, group) for v in state]
    for _ in range(2):
        while (half := state[0].shape[2] // 2) > 0:
            state = merge([v[..., :half] for v in state], [v[..., half:] for v in state])
        state = [v.reshape(len(v), 1, -1) for v in state]
    return [v[:, 0] for v in state]


def add(lower, upper):
    return [lower[0] + upper[0]]


def _welford_merge(merge, lower, upper):
    (mean_b, q_b, n_b), (mean_a, q_a, n_a) = lower, upper
    n = n_a + n_b
    share_a, share_b, gap = n_a * (f32(1) / n), n_b * (f32(1) / n), mean_b - mean_a
    mean, q = fma(mean_a, share_a, share_b * mean_b), fma(share_b, n_a * (gap * gap), q_a + q_b)
    if merge == "shifted":
        mean = np.where(n_a == 0, mean_b, fma(gap, share_b, mean_a))
    return [np.where(n > 0, mean, f32(0)), np.where(n > 0, q, f32(0)), n]


def layer_norm_statistics(x, eps, merge):
    mean = q = n = np.zeros((len(x), 128), f32)
    for value, present in thread_elements(x, 128, 4):
        gap = value - mean
        new_mean = fma(gap, f32(1) / (n + 1), mean)
        q = np.where(present, fma(gap, value - new_mean, q), q)
        mean, n = np.where(present, new_mean, mean), n + present.astype(f32)
    mean, q, _ = tree([mean, q, n], functools.partial(_welford_merge, merge), 32)
    return mean, f32(1) / np.sqrt(q / f32(x.shape[1]) + f32(eps))


def rms_norm_scale(x, eps):
    q = np.zeros((len(x), 128), f32)
    for value, present in thread_elements(x, 128, 4):
        q = np.where(present, fma(value, value, q), q)
    return f32(1) / np.sqrt(tree([q], add, 32)[0] / f32(x.shape[1]) + f32(eps))


def plain_sum(x):
    rows, width = x.shape
    vector = 4 if width >= 128 else 1
    wide, tall = (min(2 ** int(np.log2(n)), 512) for n in (width // vector, rows))
    block_height = min(tall, 512 // min(wide, 32))
    block_width = threads = min(wide, 512 // block_height)
    if -(-width // block_width) >= min(16 * block_height, 256):
        threads *= block_height
    sums = np.zeros((4, rows, threads), f32)
    for step, (value, present) in enumerate(thread_elements(x, threads, vector)):
        sums[step % 4] += np.where(present, value, f32(0))
    (total,) = tree([sums[0] + sums[1] + sums[2] + sums[3]], add, block_width)
    return total


def mean(x):
    return plain_sum(x) * (f32(len(x)) / f32(x.size))


def _horner(x, coefficients):
    total = f32(coefficients[0])
    for coefficient in coefficients[1:]:
        total = fma(total, x, coefficient)
    return total


def tanh(z):
    from ditfuse.kernels.stages.activations import TANH_NEAR

    far = fma(f32(1) / (np.exp2(abs(z) * f32(2.88539)) + 1), -2, 1)
    near = fma(_horner(z * z, TANH_NEAR.value), z, z)
    return np.where(abs(z) >= f32(0.6), np.copysign(far, z), near)


def erf(z):
    own = MODELLED["erf"]
    far = 1 - np.exp2(fma(_horner(abs(z), own.far), -abs(z), -abs(z)))
    near = fma(_horner(z * z, own.near), z, z)
    return np.where(abs(z) >= f32(own.threshold), np.copysign(far, z), near)


def _gelu_values(x, approximate):
    if approximate == "tanh":
        return f32(0.5) * x * (1 + tanh(f32(0.79788458) * fma(0.044715, x * x * x, x)))
    return f32(0.5) * x * (1 + erf(x * f32(0.70710678)))


def numpy(tensor):
    return tensor.detach().float().resolve_neg().numpy()


def rows(tensor):
    """Contiguous, as a norm's result then is: a linear's bits depend on its input's layout."""
    return numpy(tensor.contiguous()).reshape(-1, tensor.shape[-1])


def like(values, tensor):
    return torch.from_numpy(np.array(values, f32)).reshape(tensor.shape).to(tensor.dtype)


def _native_layer_norm(x, shape, weight=None, bias=None, eps=1e-5):
    if len(shape) > 1:
        weight, bias = (None if p is None else p.flatten() for p in (weight, bias))
        y, *statistics = _native_layer_norm(x.flatten(-len(shape)), [-1], weight, bias, eps)
        return y.view(x.shape), *statistics
    centre, scale = layer_norm_statistics(rows(x), eps, MODELLED["merge"])
    y = scale * (rows(x) - centre)
    if weight is not None:
        y = numpy(weight) * y if bias is None else fma(numpy(weight), y, numpy(bias))
    elif bias is not None:
        first = np.arange(x.shape[-1]) % 4 == 0
        y = np.where(first, y + numpy(bias), fma(scale, rows(x) - centre, numpy(bias)))
    return like(y, x), torch.from_numpy(centre), torch.from_numpy(scale)


def _rms_norm(x, shape, weight=None, eps=None):
    if weight is None or weight.dtype == x.dtype:
        return _fused_rms_norm(x, shape, weight, eps)[0]
    with CudaArithmetic():
        return mixed_rms_norm(x, weight, eps)


def mixed_rms_norm(x, weight, eps):
    y = x.float()
    variance = y.pow(2).mean(-1, keepdim=True) + (np.finfo(f32).eps if eps is None else eps)
    return (y * torch.rsqrt(variance) * weight).to(x.dtype)


def _fused_rms_norm(x, shape, weight=None, eps=None):
    scale = rms_norm_scale(rows(x), np.finfo(f32).eps if eps is None else eps)
    y = scale * rows(x)
    return like(y if weight is None else numpy(weight) * y, x), torch.from_numpy(scale)


def _mean(x, *dims, keepdim=False, **others):
    if dims != (-1,) or others or x.dtype != torch.float32:
        return NotImplemented
    return torch.from_numpy(mean(rows(x))).reshape(*x.shape[:-1], *[1] * keepdim)


def _multiply(x, y):
    if not all(isinstance(z, torch.Tensor) and z.dtype == torch.complex64 for z in (x, y)):
        return NotImplemented
    a, b, c, s = map(numpy, (x.real, x.imag, y.real, y.imag))
    return torch.complex(*map(torch.from_numpy, (fma(a, c, -(b * s)), fma(a, s, b * c))))


def _addcmul(x, a, b):
    dtype = torch.promote_types(torch.promote_types(a.dtype, b.dtype), x.dtype)
    return torch.from_numpy(fma(numpy(a), numpy(b), numpy(x))).to(dtype)


def _silu(x, inplace=False):
    result = _mapped(lambda z: z / (1 + np.exp(-z)), x)
    return x.copy_(result) if inplace else result


def _mapped(function, x):
    """With the strides of an elementwise result."""
    return torch.neg(x.detach()).copy_(like(function(numpy(x)), x))


def _is_of_low_rank(x):
    """Such a product is as exact as the interpreter's. A GPU compares the real ones."""
    return x.element_size() == 2 and x.shape[-1] <= 32


def _linear(x, weight, bias=None):
    plain = bias is None and type(weight) in (torch.Tensor, torch.nn.Parameter)
    if not (plain and x.dtype == weight.dtype and _is_of_low_rank(x)):
        return NotImplemented
    return F.linear(x.double(), weight.double()).float().to(x.dtype)


def _product(a, b):
    """It stands for `mm` in a backward pass. With `out`, that is another operator."""
    if _is_of_low_rank(a):
        return _product(a.double(), b.double()).float().to(a.dtype)
    return torch.mm(a, b, out=a.new_empty(0))


def _power(x, exponent):
    return x * x * x if isinstance(exponent, float) and exponent == 3 else NotImplemented


MODELS = {
    torch.native_layer_norm: _native_layer_norm,
    torch._fused_rms_norm: _fused_rms_norm,
    F.layer_norm: lambda *args, **kwargs: _native_layer_norm(*args, **kwargs)[0],
    torch.layer_norm: lambda *args: _native_layer_norm(*args)[0],
    F.rms_norm: _rms_norm,
    torch.sigmoid: functools.partial(_mapped, lambda z: 1 / (1 + np.exp(-z))),
    F.silu: _silu,
    F.gelu: lambda x, approximate="none": like(_gelu_values(numpy(x), approximate), x),
    torch.tanh: functools.partial(_mapped, tanh),
    torch.sqrt: functools.partial(_mapped, np.sqrt),
    torch.pow: _power,
    torch.Tensor.pow: _power,
    torch.Tensor.mean: _mean,
    F.linear: _linear,
    torch.Tensor.mul: _multiply,
    torch.addcmul: _addcmul,
    torch.Tensor.addcmul_: lambda x, a, b: x.copy_(_addcmul(x, a, b)),
}


_OPERATORS = {"pow": "pow.Tensor_Scalar", "normalize": "linalg_vector_norm"}


_BACKWARD_PASSES = (torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_run_backward = torch.autograd._engine_run_backward


class CudaArithmetic(TorchFunctionMode):
    differentiable = None
    """`cuda_gradients.py` supplies it."""

    def _in_backward(self, *args, **kwargs):
        """A mode is off inside the function that it handles, but recomputations need it."""
        with self, torch.library._scoped_library("aten", "IMPL") as library:
            library.impl("mm", _product, "CPU")  # Autograd's own calls never reach a mode.
            return _run_backward(*args, **kwargs)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        model, kwargs = MODELS.get(function), kwargs or {}
        if function in _BACKWARD_PASSES:
            with mock.patch.object(torch.autograd, "_engine_run_backward", self._in_backward):
                return function(*args, **kwargs)
        if model and isinstance(args[0], torch.Tensor) and args[0].is_cpu and args[0].numel():
            name = _OPERATORS.get(function.__name__, function.__name__)
            if torch.is_autocast_enabled("cpu") and name in POLICIES:
                args, kwargs = cast(POLICIES[name], (args, kwargs))
            with np.errstate(all="ignore"), torch._C._DisableAutocast():
                operands = (*args, *kwargs.values()) if torch.is_grad_enabled() else ()
                if any(getattr(own, "requires_grad", False) for own in operands):
                    result = self.differentiable(function, model, args, kwargs)
                else:
                    result = model(*args, **kwargs)
            if result is not NotImplemented:
                return result
        return function(*args, **kwargs)
