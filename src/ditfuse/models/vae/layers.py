"""Takes a `Map` through a module: by restating it if nothing can tell, and otherwise by calling it.

A restatement has the signature of its class's forward, with a `Map` for the tensor. It changes that
map in place, or returns `Declined` before it has done anything.
"""

import functools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn
from torch._C import _is_tracing, _len_torch_dispatch_stack
from torch.compiler import is_dynamo_compiling

from ditfuse.models.parts import mlp  # noqa: F401  It reviews Dropout, Identity and SiLU.
from ditfuse.models.vae.convolution import ALIGNMENT, Convolution
from ditfuse.models.vae.layouts import MINIATURE_SIZE
from ditfuse.models.vae.maps import ACTIVATE, NORM, Map
from ditfuse.ops.channel import axes
from ditfuse.ops.channel.fields import PAD_MODES
from ditfuse.patching.borrowing import borrowed
from ditfuse.patching.recipe import Declined, Recipe, note, note_called
from ditfuse.patching.skipping import Reviewed, may_skip
from ditfuse.runtime.gradients import NEEDED
from ditfuse.runtime.step import current_step, may_need_gradients


class Beside(NamedTuple):
    """What a restatement returns if its forward gives a pair: the map, and this."""

    value: Any


Restatement = Callable[..., Declined | Beside | None]

UNKNOWN_PARAMETERS = Declined("its parameters are not of a kind that the recipe knows")

LARGE = 2**23
"""Below this, a `Map` costs the host more than channels-last convolutions save the GPU.

In a denoiser, whose other layers are short too, that holds up to twice as much.
"""

_RESTATED: dict[type, Restatement] = {}


def through(module: nn.Module, x: Map, /, *args: Any, **kwargs: Any) -> Any:
    """`x = module(x, *args, **kwargs)`. If that gives a pair, it returns the second of it."""
    restated, declined = _RESTATED.get(module.__class__), None
    module = borrowed(module, x.device) if restated else module
    if restated and x.suits_kernels and may_skip(module, module.__class__):
        outcome = restated(module, x, *args, **kwargs)
        if not isinstance(outcome, Declined):
            return outcome and outcome.value
        declined = outcome
    # Other classes report themselves.
    if restated and type(module).__module__.startswith("torch."):
        if declined:
            note(f"{type(module).__name__}: {declined.reason}")
        else:
            note_called(module)
    y = module(x.tensor(), *args, **kwargs)
    y, beside = y if isinstance(y, tuple) else (y, None)
    x.reset(y)
    return beside


def through_each(x: Map, *modules: nn.Module | None) -> None:
    for module in modules:
        if module is not None:
            through(module, x)


def layer(
    source: ModuleType,
    class_name: str,
    *,
    reviewed: str,
    restates: Sequence[str] = (),
    if_small: Callable[..., Tensor | Declined] | None = None,
) -> Callable[[Restatement], Recipe]:
    """Like `Recipe`, for a restatement. Its recipe serves wherever the module is called.

    `if_small` is a plain recipe for a tensor of less than `LARGE` elements.
    """

    def register(restated: Restatement) -> Recipe:
        @functools.wraps(restated, assigned=())
        def fused(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if not isinstance(args[0], Tensor):
                return Declined("its input is not a tensor")
            # A tracer or a dispatch mode would take the experiments on layouts for the model's.
            if is_dynamo_compiling() or _len_torch_dispatch_stack() or _is_tracing():
                return Declined("it is being traced")
            if may_need_gradients():
                return Declined(NEEDED)
            step = current_step()
            if if_small and args[0].numel() < LARGE * (1 + step.trains) and not step.replayable:
                return if_small(module, *args, **kwargs)
            x = Map(args[0])
            if not x.suits_kernels:
                return Declined("its input is not a feature map of a dtype that the kernels know")
            outcome = restated(module, x, *args[1:], **kwargs)
            if isinstance(outcome, Beside):
                return x.tensor(), outcome.value
            return outcome or x.tensor()

        recipe = Recipe(source, class_name, reviewed=reviewed, restates=restates)(fused)
        _RESTATED[recipe.stock_class] = restated
        return recipe

    return register


def pad(x: Map, padding: Sequence[int], mode: str = "constant") -> None:
    """`F.pad`."""
    if can_pad(padding, mode):
        x.follow(F.pad, tuple(padding), mode)
        x.pad(tuple(padding), mode)
    else:
        x.reset(F.pad(x.tensor(), padding, mode))


def can_pad(padding: Sequence[int], mode: str) -> bool:
    return mode in PAD_MODES and all(0 <= amount < MINIATURE_SIZE for amount in padding)


def fits(conv: Any, x: Map) -> bool:
    """Whether `convolve` may do that module's convolution of x."""
    weight = conv.weight
    return (
        (conv.groups, weight.shape[1], weight.data_ptr() % ALIGNMENT) == (1, x.shape[1], 0)
        if x.takes(weight, conv.bias)
        else False
    )


def convolve(conv: Any, x: Map) -> None:
    """What torch's forward of a convolution does."""
    padding = conv.padding
    if conv.padding_mode != "zeros":
        pad(x, conv._reversed_padding_repeated_twice, conv.padding_mode)
        padding = (0,) * len(conv.stride)
    options = (o if isinstance(o, str) else tuple(o) for o in (conv.stride, padding, conv.dilation))
    x.convolve(Convolution(conv.weight, conv.bias, *options))  # type: ignore[arg-type]


def _conv2d(conv: Any, input: Tensor) -> Tensor:
    own = conv._parameters
    if "weight" not in own or "bias" not in own or conv.padding_mode != "zeros":
        return conv.forward(input)
    options = conv.stride, conv.padding, conv.dilation, conv.groups
    return F.conv2d(input, own["weight"], own["bias"], *options)


def silu(x: Map) -> None:
    x.stage(ACTIVATE, activation="silu")
    x.follow(F.silu)


def group_norm(module: Any, x: Map, order: axes.Axes, per_frame: bool = False) -> None:
    """`order` is the layout in which stock's norm reads x."""
    x.settle(order)
    weight, shift = (None if p is None else p.to(x.dtype) for p in (module.weight, module.bias))
    parameters = {"weight": weight, "shift": shift, "eps": float(module.eps)}
    x.stage(
        NORM,
        norm="group",
        norm_axes=order,
        groups=module.num_groups,
        per_frame=per_frame,
        **parameters,
    )


def suits_group_norm(module: Any, x: Map, per_frame: bool = False) -> bool:
    several = x.shape[1] > 1 and max(x.shape[2 + per_frame :]) > 1
    return several and x.shape[1] == module.num_channels and x.takes(module.weight, module.bias)


def _group_norm(module: Any, x: Map) -> Declined | None:
    if not suits_group_norm(module, x):
        return UNKNOWN_PARAMETERS
    x.autocast("group_norm")
    x.follow(F.group_norm, 1)  # PyTorch reads a map in the layout that it gives the result.
    last = x.layout.strides[1] == 1
    group_norm(module, x, (axes.channels_last if last else axes.planar)(len(x.shape)))
    return None


def convolution(conv: Any, x: Map) -> Declined | None:
    if not fits(conv, x) or conv.weight.dim() != len(x.shape):
        return UNKNOWN_PARAMETERS
    convolve(conv, x)
    return None


def _silu(module: Any, x: Map) -> Declined | None:
    if module.inplace:
        return Declined("it works in place")
    silu(x)
    return None


def _dropout(module: Any, x: Map) -> Declined | None:
    return Declined("it is training") if module.training and module.p else None


def _zero_pad(module: Any, x: Map) -> Declined | None:
    if module.value != 0:
        return UNKNOWN_PARAMETERS
    pad(x, module.padding)
    return None


Reviewed(nn, "Conv2d", restates=["Conv2d._conv_forward"], reviewed="ba96ede1", quickly=_conv2d)
Reviewed(nn, "Conv3d", restates=["Conv3d._conv_forward"], reviewed="fbf589e1")
Reviewed(nn, "GroupNorm", reviewed="3ae68c77")
Reviewed(nn, "Sequential", reviewed="49bc3356")
Reviewed(nn, "ZeroPad2d", reviewed="aa6ab1f0")
_RESTATED.update(
    {
        nn.Conv2d: convolution,
        nn.Conv3d: convolution,
        nn.Dropout: _dropout,
        nn.GroupNorm: _group_norm,
        nn.Identity: lambda module, x: None,
        nn.Sequential: lambda module, x: through_each(x, *module),
        nn.SiLU: _silu,
        nn.ZeroPad2d: _zero_pad,
    }
)
