"""`Norm`, the description of a normalisation that other ops fuse, and its reference."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ditfuse.ops.checks import at_least_float32, check_choice, check_float

_KINDS = ("layer", "rms")
_ROUNDINGS = ("output", "before_weight", "fp32")
_FLOAT32_EPS = torch.finfo(torch.float32).eps
_DIFFUSERS_NORMS = {"RMSNorm": ("rms", "before_weight"), "FP32LayerNorm": ("layer", "fp32")}
_TORCH_NORMS = {nn.LayerNorm: ("layer", "output"), nn.RMSNorm: ("rms", "output")}


@dataclass(eq=False, slots=True)
class Norm:
    """A normalisation over the last axis, with fp32 statistics.

    `kind` is `"layer"`, n = (x - mean) / sqrt(variance + eps), or `"rms"`,
    n = x / sqrt(mean(x²) + eps). With `[z]` for z rounded, `rounding` is one of:

    - `"output"`: `[n·weight + bias]`, as in `torch.nn`.
    - `"before_weight"`: `[[[n]·weight] + bias]`, as in diffusers' `RMSNorm`. An fp32 weight keeps
      the result in fp32.
    - `"fp32"`: `n·weight + bias` stays in fp32 into the next stage, as in Wan's blocks.
    """

    kind: str
    eps: float = 1e-6
    weight: Tensor | None = None
    bias: Tensor | None = None
    rounding: str = "output"

    def __post_init__(self) -> None:
        if self.kind not in _KINDS or self.rounding not in _ROUNDINGS:
            check_choice("kind", self.kind, _KINDS)
            check_choice("rounding", self.rounding, _ROUNDINGS)
        if not isinstance(self.eps, (int, float)) or not self.eps >= 0:
            raise ValueError(f"eps is {self.eps!r}; expected a number that is 0 or more")

    @classmethod
    def of(cls, module: nn.Module) -> "Norm":
        """The norm of a torch or diffusers module, sharing its present parameters.

        diffusers' `FP32LayerNorm` gives `rounding="fp32"`.
        """
        source: Any = module
        module_type = type(module)
        form = _TORCH_NORMS.get(module_type)
        if form is None and module_type.__module__ == "diffusers.models.normalization":
            form = _DIFFUSERS_NORMS.get(module_type.__name__)
        if form is None:
            raise TypeError(
                f"module is a {module_type.__qualname__}; expected torch's LayerNorm or RMSNorm, "
                "or diffusers' RMSNorm or FP32LayerNorm"
            )
        kind, rounding = form
        shape = source.dim if rounding == "before_weight" else source.normalized_shape
        if len(shape) != 1:
            raise ValueError(f"module normalises over {list(shape)}; expected a single axis")
        weight, bias = source.weight, None if module_type is nn.RMSNorm else source.bias
        return cls(kind, _FLOAT32_EPS if source.eps is None else source.eps, weight, bias, rounding)


NormFields = tuple[Tensor | None, Tensor | None, str, float, str]
_NO_NORM: NormFields = (None, None, "", 0.0, "")


def to_fields(name: str, norm: Norm | None) -> NormFields:
    """Weight, bias, kind, eps and rounding: a registered op takes no objects."""
    if norm is None:
        return _NO_NORM
    if not isinstance(norm, Norm):
        raise TypeError(f"{name} is a {type(norm).__name__}; expected a Norm, as from Norm.of")
    return norm.weight, norm.bias, norm.kind, float(norm.eps), norm.rounding


def from_fields(
    weight: Tensor | None, bias: Tensor | None, kind: str, eps: float, rounding: str
) -> Norm | None:
    return Norm(kind, eps, weight, bias, rounding) if kind else None


def check_parameters(prefix: str, norm: Norm, width: int) -> None:
    for name, parameter in (("weight", norm.weight), ("bias", norm.bias)):
        if parameter is not None:
            check_float(prefix + name, parameter)
            if tuple(parameter.shape) != (width,):
                raise ValueError(
                    f"{prefix}{name} has shape {list(parameter.shape)}; expected [{width}]"
                )


def normalise(x: Tensor, norm: Norm) -> Tensor:
    """The reference. Its dtype is the one that the next stage sees."""
    weight, bias, width = norm.weight, norm.bias, [int(x.shape[-1])]  # rms_norm fails on a symbol.
    if norm.rounding == "before_weight":
        if norm.kind == "layer":
            y = F.layer_norm(x, width, eps=norm.eps)
        else:
            y = x * torch.rsqrt(at_least_float32(x).pow(2).mean(-1, keepdim=True) + norm.eps)
        y = y.to(x.dtype) if weight is None else y.to(weight.dtype) * weight
        return y if bias is None else y + bias

    rms_with_bias = norm.kind == "rms" and bias is not None
    mixed = any(p is not None and p.dtype != x.dtype for p in (weight, bias))
    y = at_least_float32(x) if norm.rounding == "fp32" or mixed or rms_with_bias else x
    weight, bias = (None if p is None else p.to(y.dtype) for p in (weight, bias))
    if norm.kind == "layer":
        y = F.layer_norm(y, width, weight, bias, norm.eps)
    else:
        y = F.rms_norm(y, width, weight, norm.eps)
        y = y if bias is None else y + bias
    return y.to(x.dtype) if norm.rounding == "output" else y
