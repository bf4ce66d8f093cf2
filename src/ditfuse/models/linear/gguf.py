"""diffusers' GGUF linear: one kernel dequantises the weight for each call, and nothing is kept."""

from typing import Any

import torch
import torch.nn.functional as F
from diffusers.quantizers.gguf import utils as stock
from torch import Tensor

from ditfuse.ops.block_formats import GGUF_FORMATS
from ditfuse.ops.dequantise import DEQUANTISE
from ditfuse.patching.family import Family
from ditfuse.patching.recipe import Declined, Recipe
from ditfuse.runtime.call import KERNEL_DTYPES

_RESTATED = [
    *(f"dequantize_blocks_{name}" for name in (*GGUF_FORMATS, "BF16")),
    *("dequantize_gguf_tensor", "get_scale_min", "split_block_dims", "to_uint32"),
]


@Recipe(
    stock,
    "GGUFLinear",
    layer="GGUF",
    method="forward_native",
    restates=_RESTATED,
    reviewed="443b36ca",
)
def linear(layer: Any, inputs: Any) -> Tensor | Declined:
    weight, dtype = layer.weight, layer.compute_dtype
    if type(weight) is not stock.GGUFParameter:
        return Declined("")
    name = getattr(weight.quant_type, "name", "")
    own = getattr(stock, f"dequantize_blocks_{name}", None)
    if not (name in GGUF_FORMATS or name == "BF16") or dtype not in KERNEL_DTYPES:
        return Declined(f"there is no kernel for {name} to {dtype}")
    if stock.dequantize_functions.get(weight.quant_type) is not own:
        return Declined("other code has replaced its dequantiser")
    data = weight.as_tensor().view(torch.uint8)
    if name == "BF16":
        weight = data.view(torch.bfloat16).to(dtype)
    else:
        (weight,) = DEQUANTISE((data, name, dtype), (None,))
    bias = layer.bias
    return F.linear(inputs, weight, None if bias is None else bias.to(dtype))


FAMILY = Family(parts=[linear])
