"""peft's LoRA linear. The base layer and the down-projections are called as they are."""

from typing import Any

import torch
from peft.tuners.lora import layer as stock
from torch import Tensor, nn

from ditfuse.models.parts.blocks import gated
from ditfuse.models.parts.mlp import is_idle
from ditfuse.ops.low_rank import LOW_RANK, MOST_RANKS, padded
from ditfuse.patching.recipe import Declined, LayerRecipe
from ditfuse.patching.skipping import is_altered, may_skip
from ditfuse.runtime.call import KERNEL_DTYPES


def _is_plain_product(up: Any, scaling: object, down: Tensor, y: Tensor) -> bool:
    """Whether a kernel may do `up(down) * scaling`, from the weight alone."""
    if not (type(scaling) in (float, int) and may_skip(up, nn.Linear)):
        return False
    weight, bias = up._parameters.get("weight"), up._parameters.get("bias", up)
    return (
        bias is None
        and type(weight) is nn.Parameter
        and weight.dtype == down.dtype == y.dtype
        and y.dim() > 1
        and y.shape == (*down.shape[:-1], len(weight))
        and weight.is_contiguous() & down.is_contiguous() & y.is_contiguous()
    )


def _with_products(y: Tensor, waiting: list[tuple[Tensor, Tensor, float]], ours: bool) -> Tensor:
    """It empties `waiting`, and overwrites y if that is `ours`."""
    if not waiting:
        return y
    downs, ups, scalings = zip(*waiting)
    waiting.clear()
    down, up = (torch.cat(parts, -1) if len(parts) > 1 else parts[0] for parts in (downs, ups))
    call = (y, down, up, tuple([weight.shape[1] for weight in ups]), scalings)
    return LOW_RANK(call, (y if ours else None,))[0]


@LayerRecipe(
    stock, "Linear", "LoRA", restates=["LoraLayer._check_forward_args"], reviewed="0dfbe664"
)
def lora(layer: Any, x: Any) -> Tensor | Declined:
    if layer.disable_adapters or layer.merged:
        return Declined("")
    modules = layer._modules  # `getattr` takes a microsecond for each.
    downs, ups, dropouts = (modules[name]._modules for name in ("lora_A", "lora_B", "lora_dropout"))
    adapters = [name for name in layer.active_adapters if name in downs]
    if any(name in layer.lora_variant for name in adapters):
        return Declined("it has a DoRA or another variant")

    base = modules["base_layer"]
    y = base(x)
    dtype = y.dtype
    # No other code has seen the result of these, so it may be overwritten.
    ours = (type(base) is nn.Linear or type(base).__name__ == "GGUFLinear") and not is_altered(base)
    waiting: list[tuple[Tensor, Tensor, float]] = []
    for name in adapters:
        up, dropout, scaling = ups[name], dropouts[name], layer.scaling[name]
        x = layer._cast_input_dtype(x, downs[name].weight.dtype)
        down = downs[name](x if may_skip(dropout, nn.Identity) or is_idle(dropout) else dropout(x))
        if _is_plain_product(up, scaling, down, y):
            if waiting and sum(padded(w[0].shape[-1]) for w in (*waiting, [down])) > MOST_RANKS:
                y, ours = _with_products(y, waiting, ours), True
            waiting.append((down, up.weight, scaling))
            continue
        y, product = _with_products(y, waiting, ours), up(down)
        # A compiled hot-swap keeps its scalings in tensors.
        usual = not isinstance(scaling, Tensor) or (scaling.is_cuda and scaling.dim() == 0)
        usual = usual and y.dtype in KERNEL_DTYPES and product.dtype in KERNEL_DTYPES
        y, ours = gated(y, product, scaling) if usual else y + product * scaling, True
    return _with_products(y, waiting, ours).to(dtype)


RECIPES = [lora]
