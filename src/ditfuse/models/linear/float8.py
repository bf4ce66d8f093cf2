"""torchao's dynamic FP8 linear. Its layers are plain linears, whose weights bring the code."""

import functools
import math
import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torchao.quantization.quantize_.workflows.float8 import float8_tensor as stock

from ditfuse.models.parts.mlp import AFTER_SWIGLU
from ditfuse.models.parts.projections import AFTER_NORM, once_for_each_input
from ditfuse.ops.quantise import FP8, QUANTISE, WIDEST_MADE, QuantiseCall
from ditfuse.ops.row.quantising import BY_ROW, MODULATE_QUANTISE, RESIDUAL_QUANTISE
from ditfuse.patching.family import Family
from ditfuse.patching.forwards import is_ours
from ditfuse.patching.recipe import Declined, Recipe
from ditfuse.runtime.call import KERNEL_DTYPES
from ditfuse.runtime.gradients import NEEDED
from ditfuse.runtime.operator import Fields
from ditfuse.runtime.step import may_need_gradients


class _Handlers:
    """torchao's handler of `F.linear` as an attribute, so that a recipe can take its place."""

    __name__ = "Float8Tensor"

    @property
    def linear(self) -> Any:
        return stock.Float8Tensor._TORCH_FN_TABLE.get(stock.Float8Tensor, {}).get(F.linear)

    @linear.setter
    def linear(self, handler: Any) -> None:
        stock.Float8Tensor._TORCH_FN_TABLE[stock.Float8Tensor][F.linear] = handler


Float8Linear = _Handlers()
_PREPARED = "_ditfuse_fp8"
"""In this attribute, a norm's result carries its version, rows and scales to a linear."""
_RESTATED = [
    f"{stock.__name__}:{name}"
    for name in (
        *("_float8_addmm_impl", "Float8Tensor.from_hp", "_choose_quant_func_and_quantize_tensor"),
        *("get_block_size", "preprocess_scale"),
    )
] + [
    f"torchao.quantization.quant_primitives:{name}"
    for name in ("_choose_scale_float8", "_quantize_affine_float8")
]


_has_mslk = functools.cache(lambda: bool(stock._is_mslk_available() and stock.is_sm_at_least_90()))


def _runs_mslk(preference: Any, per_tensor: bool) -> bool:
    """Left to choose, torchao takes MSLK's kernels from sm_90 on, for scales by row.

    0.17 takes them for a scale per tensor too, but only before sm_100, which its code asks about.
    """
    if preference.name != "AUTO":
        return bool(preference.name != "TORCH")
    if per_tensor and "is_sm_at_least_100" not in stock._float8_addmm_impl.__code__.co_names:
        return False
    return _has_mslk() and not (per_tensor and stock.is_sm_at_least_100())


def _quantising(weight: Any, x: Tensor) -> tuple[bool, float, float] | Declined:
    """Whether each of x's rows gets a scale of its own, and the bounds of their peaks."""
    options, data = weight.act_quant_kwargs, weight.qdata
    if options is None:  # Only the weight is quantised.
        return Declined("")
    if may_need_gradients():
        return Declined(NEEDED)
    if type(x) is not Tensor or x.dtype not in KERNEL_DTYPES or not (x.dim() and x.numel()):
        return Declined("its input is empty, or not of a dtype that the recipe knows")
    kind, blocks = type(options.granularity), tuple(weight.block_size)
    per_row = (
        kind is stock.PerRow and options.granularity.dim == -1 and blocks == (1, data.shape[-1])
    )
    per_tensor = kind is stock.PerTensor and blocks == data.shape
    if blocks == (128, 128):  # torchao takes such a weight for one that is scaled by blocks.
        return Declined("")
    if not (per_row or per_tensor) or options.float8_dtype != FP8 or data.dim() != 2:
        return Declined("it is not e4m3 with a scale for each row or tensor")
    if any(_runs_mslk(own.kernel_preference, per_tensor) for own in (weight, options)):
        return Declined("torchao uses MSLK's kernels for it")
    most = math.inf if options.hp_value_ub is None else float(options.hp_value_ub)
    return per_row, float(options.hp_value_lb or 0), most


def _quantised(x: Tensor, *options: Any) -> list[Tensor]:
    version, *prepared = x.__dict__.pop(_PREPARED, (None,))
    if prepared and options == BY_ROW and version == x._version:
        return prepared
    x = x if x.stride(-1) == 1 else x.contiguous()  # A UNet's tokens are a view of its map.
    return QUANTISE((x, *options, None, None), (None, None))


def _product(rows: Tensor, scale: Tensor, weight: Any, bias: Tensor | None, like: Tensor) -> Tensor:
    rows, data = stock.preprocess_data(rows, weight.qdata.t(), weight.mm_config)
    y = stock.addmm_float8_unwrapped_inference(
        *(rows, scale, data, weight.scale.t()),
        output_dtype=like.dtype,
        bias=bias,
        use_fast_accum=weight.mm_config.use_fast_accum,
    )
    return y.reshape(*like.shape[:-1], y.shape[-1])


@Recipe(
    sys.modules[__name__],
    "Float8Linear",
    layer="FP8",
    method="linear",
    restates=_RESTATED,
    reviewed="09c43584 f161b19a 883fc6c4",
)
def linear(function: Any, types: Any, args: Any, kwargs: Any) -> Tensor | Declined:
    if kwargs or len(args) < 2 or type(args[1]) is not stock.Float8Tensor:
        return Declined("")
    x, weight, bias = args[0], args[1], args[2] if len(args) > 2 else None
    if isinstance(options := _quantising(weight, x), Declined):
        return options
    rows, scale = once_for_each_input(_quantised, x, *options)
    return _product(rows, scale, weight, bias, x)


def _is_fused() -> bool:
    return is_ours(Float8Linear.linear) and not linear.outdated()


def _after_norm(weight: Any, call: Fields) -> list[Tensor] | None:
    """The norm's result is then not read again."""
    x, update = call[:2]
    if _quantising(weight, x) != BY_ROW or not _is_fused():
        return None
    operator = MODULATE_QUANTISE if update is None else RESIDUAL_QUANTISE
    with torch.inference_mode(False), torch.no_grad():  # An inference tensor has no version.
        *results, rows, scale = operator(call, operator.no_outs)
    setattr(results[-1], _PREPARED, (results[-1]._version, rows, scale))
    return results


def _after_swiglu(module: Any, gate: Tensor, up: Tensor, before: Tensor | None) -> Tensor | None:
    """The activation then never reaches memory in 16 bits."""
    options = _quantising(weight := module.weight, gate)
    if isinstance(options, Declined) or not _is_fused():
        return None
    call = QuantiseCall(gate, *options, up, before)
    is_dense = gate.stride(-1) == up.stride(-1) == 1 and (before is None or before.stride(-1) == 1)
    if not (call.per_row and is_dense and sum(call.widths) <= WIDEST_MADE):
        return None
    rows, scale = QUANTISE(call, (None, None))
    return _product(rows, scale, weight, module.bias, gate)


AFTER_NORM[stock.Float8Tensor] = _after_norm
AFTER_SWIGLU[stock.Float8Tensor] = _after_swiglu
FAMILY = Family(parts=[linear])
