"""peft's LoRA linear. The base layer and the down-projections stay PyTorch's."""

from collections.abc import Sequence
from math import gcd
from typing import Any

import torch
from peft.tuners.lora import layer as stock
from torch import Tensor, nn

from ditfuse.models.linear.lora_node import Adapted, in_one_node
from ditfuse.models.parts import mlp  # noqa: F401  It reviews Dropout and Linear.
from ditfuse.models.parts.blocks import gated
from ditfuse.models.parts.norms import kernel_pays
from ditfuse.models.parts.projections import TOGETHER
from ditfuse.models.parts.remaking import Making, making_of, projected
from ditfuse.ops.low_rank.call import LOW_RANK
from ditfuse.ops.low_rank.products import ALIGNMENT, FEWEST_ROWS, MOST_RANKS, padded
from ditfuse.patching import autocast
from ditfuse.patching.family import Family
from ditfuse.patching.recipe import Declined, Recipe
from ditfuse.patching.record import has_only
from ditfuse.patching.replay.adapters import NUMBERS, scalings_in_memory
from ditfuse.patching.skipping import is_altered, may_skip
from ditfuse.runtime.call import KERNEL_DTYPES
from ditfuse.runtime.launch import VECTOR_BYTES
from ditfuse.runtime.step import current_step, may_need_gradients

_PLAIN = frozenset({stock.Linear, nn.Linear, nn.Identity, nn.ModuleDict, nn.ParameterDict})

Product = tuple[Tensor, Tensor, int, Any]
"""An adapter's down-projected input, its up-projection's weight, its rank and its scaling."""


def _plain_weight(linear: nn.Module, x: Tensor) -> Tensor | None:
    """The weight, cast as autocast would, if `linear(x)` is nothing but a product with it."""
    weight = linear._parameters.get("weight")
    if (
        type(weight) is nn.Parameter
        and linear._parameters.get("bias", linear) is None
        and may_skip(linear, nn.Linear)
        and weight.is_contiguous() & x.is_contiguous()
    ):
        return autocast.cast_weight(weight)
    return None


def _plain_factor(up: nn.Module, down: Tensor, y: Tensor) -> Tensor | None:
    """The weight of `up`, if a kernel may do `up(down)` from that alone."""
    weight, shape = _plain_weight(up, down), y.shape
    if (
        weight is not None
        and weight.dtype == down.dtype == y.dtype
        and len(shape) > 1
        and (shape[:-1], shape[-1]) == (down.shape[:-1], weight.shape[0])
        and y.is_contiguous()
        and not (weight.data_ptr() | down.data_ptr()) % VECTOR_BYTES  # cuBLAS chooses by that too.
    ):
        return weight
    return None


def _projected_down(down: nn.Module, dropout: nn.Module, x: Tensor, making: Making) -> Tensor:
    """`down(dropout(x))`, which keeps x for the backward pass only if it must."""
    weight = _plain_weight(down, x) if may_skip(dropout, nn.Identity) and x.ndim > 1 else None
    dtype = autocast.product_dtype(x) or x.dtype
    if weight is not None and weight.requires_grad and weight.dtype == dtype:
        return projected(x, weight, making)
    return down(dropout(x))


def _is_cast_back(x: Tensor, dropout: nn.Module, down: nn.Module) -> bool:
    """Whether autocast would undo peft's cast of x to fp32, and nothing would see either."""
    return (
        x.dtype == autocast.product_dtype(x)
        and may_skip(dropout, nn.Identity)
        and may_skip(down, nn.Linear)
        and x.is_contiguous()
        and not (x.is_cuda and x.data_ptr() % ALIGNMENT)  # A CPU's new tensors vary in that.
    )


def _side_by_side(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat([*parts], -1) if len(parts) > 1 else parts[0]


def _with_products(y: Tensor, waiting: list[Product], ours: bool) -> Tensor:
    """It empties `waiting`, and overwrites y if that is `ours`."""
    if not waiting:
        return y
    downs, ups, ranks, scalings = zip(*waiting)
    waiting.clear()
    down, up = _side_by_side(downs), _side_by_side(ups)
    factors = None
    if isinstance(scalings[0], Tensor):
        factors = torch.stack(scalings) if len(scalings) > 1 else scalings[0][None]
        scalings = (1.0,) * len(ranks)
    return LOW_RANK((y, down, up, ranks, scalings, factors, False), (y if ours else None,))[0]


def _in_one_pass(layer: Any, adapters: list[str], x: Tensor) -> Tensor | None:
    """The usual case without gradients or autocast, in little of the host's time. Or else None."""
    downs, ups, dtype = layer.lora_A._modules, layer.lora_B._modules, x.dtype
    weights, ranks, scalings = [], [], [layer.scaling[name] for name in adapters]
    for name in adapters:
        down, up = downs[name]._parameters.get("weight"), ups[name]._parameters
        weight = up.get("weight")
        is_plain = type(weight) is type(down) is nn.Parameter and up.get("bias", up) is None
        if not (is_plain and weight.dtype is down.dtype is dtype and weight.is_contiguous()):
            return None
        weights.append(weight)
        ranks.append(weight.shape[1])
    is_usual = x.is_contiguous() and x.numel() >= FEWEST_ROWS * x.shape[-1] > 0
    if not (is_usual and NUMBERS.issuperset(map(type, scalings))):
        return None
    if sum(map(padded, ranks)) > MOST_RANKS or gcd(*map(Tensor.data_ptr, weights)) % VECTOR_BYTES:
        return None
    y, rows = layer.base_layer(x), x.flatten(0, -2)
    down = _side_by_side([downs[name](rows) for name in adapters])
    call = y, down.view(*y.shape[:-1], -1), _side_by_side(weights), (*ranks,), (*scalings,)
    return LOW_RANK((*call, None, False), (y,))[0]


def _added(y: Tensor, product: Tensor, scaling: Any, stands_for_a_number: bool) -> Tensor:
    """`y + product * scaling`."""
    is_scalar = not isinstance(scaling, Tensor) or (scaling.is_cuda and scaling.dim() == 0)
    if stands_for_a_number or (is_scalar and {y.dtype, product.dtype} <= {*KERNEL_DTYPES}):
        return gated(y, product, scaling, numbers="gate" * stands_for_a_number)
    return y + product * scaling


def _active(layer: Any) -> list[str] | Declined:
    if layer.disable_adapters or layer.merged:
        return Declined("")
    adapters = [*filter(layer.lora_A._modules.__contains__, layer.active_adapters)]
    if not layer.lora_variant.keys().isdisjoint(adapters):
        return Declined("it has a DoRA or another variant")
    return adapters


def _adapted(layer: Any, name: str) -> Adapted | None:
    """The tensors of a direct layer that is made of plain linears."""
    if not has_only(layer, _PLAIN):
        return None
    base, down = layer.base_layer._parameters, layer.lora_A._modules[name]._parameters
    up = layer.lora_B._modules[name]._parameters
    if "bias" not in base or not down.get("bias", down) is up.get("bias", up) is None:
        return None
    weights = down.get("weight"), up.get("weight")
    return Adapted(base.get("weight"), base["bias"], layer.scaling[name], *weights)


def _together(layers: Sequence[Any], x: Tensor) -> Sequence[Tensor] | None:
    found = []
    for layer in layers:
        adapters = _active(layer) if type(layer).__call__ is lora.directly else None
        is_single = type(adapters) is list and len(adapters) == 1
        if not (is_single and (own := _adapted(layer, adapters[0]))):  # type: ignore[index]
            return None
        found.append(own)
    return in_one_node(found, x)


@Recipe(
    stock,
    "Linear",
    layer="LoRA",
    restates=["LoraLayer._check_forward_args", "LoraLayer._cast_input_dtype"],
    reviewed="d7df8517",
)
def lora(layer: Any, x: Any) -> Tensor | Declined:
    adapters = _active(layer)
    if isinstance(adapters, Declined):
        return adapters
    making, trains = None, may_need_gradients()
    if trains and len(adapters) == 1:
        making = making_of(x)
        if not making and (own := _adapted(layer, adapters[0])) and (ys := in_one_node([own], x)):
            return ys[0]
    elif adapters and not (trains or current_step().replayable or autocast.product_dtype(x)):
        is_plain = has_only(layer, _PLAIN) and type(x) is Tensor and x.dtype in KERNEL_DTYPES
        if is_plain and (y := _in_one_pass(layer, adapters, x)) is not None:
            return y
    downs, ups, dropouts = layer.lora_A._modules, layer.lora_B._modules, layer.lora_dropout._modules
    y = (base := layer.base_layer)(x)
    dtype = y.dtype
    # No other code has seen the result of these, so it may be overwritten.
    ours = may_skip(base, nn.Linear) or (
        type(base).__name__ == "GGUFLinear" and not is_altered(base)
    )
    is_usual = dtype in KERNEL_DTYPES and current_step().replayable
    is_usual = is_usual and all(ups[name].weight.dtype in KERNEL_DTYPES for name in adapters)
    in_memory = scalings_in_memory(layer, adapters) if is_usual else {}
    # Only a graph's launches are free, and a small kernel does not pay for any other.
    is_small = y.numel() < FEWEST_ROWS * y.shape[-1] or (trains and not kernel_pays(y))
    waiting, room = list[Product](), MOST_RANKS
    for name in adapters:
        up, scaling = ups[name], layer.scaling[name]
        dropout, wanted = dropouts[name], downs[name].weight.dtype
        if x.dtype != wanted:
            is_last = name == adapters[-1] and wanted == torch.float32
            # The backward pass must not depend on a leaf, which may be the caller's to overwrite.
            if not (is_last and _is_cast_back(x, dropout, downs[name])) or (trains and x.is_leaf):
                x = layer._cast_input_dtype(x, wanted)
        down = (
            _projected_down(downs[name], dropout, x, making) if making else downs[name](dropout(x))
        )
        if is_small and not in_memory:
            y = y + up(down) * scaling
            continue
        is_number, rank = type(scaling) in NUMBERS, down.shape[-1]
        # A compiled hot-swap keeps its scalings in tensors.
        is_scalar = type(scaling) is Tensor and scaling.is_cuda and scaling.dim() == 0
        weight = _plain_factor(up, down, y) if is_number or is_scalar else None
        if weight is not None and is_number and not trains:
            room -= (size := padded(rank))
            if room < 0 and waiting:
                y, ours, room = _with_products(y, waiting, ours), True, MOST_RANKS - size
            waiting.append((down, weight, rank, in_memory.get(name, scaling)))
            continue
        y = _with_products(y, waiting, ours)
        if weight is not None and is_number:  # Side by side, their gradients would be slices.
            (y,) = LOW_RANK((y, down, weight, (rank,), (scaling,), None, False), (None,))
        elif weight is not None and scaling.dtype == torch.float32 and not trains:
            call = y, down, weight, (rank,), (1.0,), scaling[None], True
            (y,) = LOW_RANK(call, (y if ours else None,))
        else:
            y = _added(y, up(down), in_memory.get(name, scaling), name in in_memory)
        ours = True
    y = _with_products(y, waiting, ours)
    return y if y.dtype == dtype else y.to(dtype)


TOGETHER[stock.Linear] = _together
FAMILY = Family(parts=[lora])
