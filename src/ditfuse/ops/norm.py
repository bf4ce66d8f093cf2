"""`Norm`, the description of a normalisation that other ops fuse, and its reference."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ditfuse.ops.checks import at_least_float32, check_choice, check_float
from ditfuse.runtime.gradients import pulled_back

_KINDS = ("layer", "rms", "rms_by_mean")
_PLUS_ONE: dict[bool | str, str] = {True: "+1", "fp32": "+1.0"}
_BY_SUFFIX = {suffix[1:]: value for value, suffix in _PLUS_ONE.items()}
_ROUNDINGS = ("output", "before_weight", "fp32")
_FLOAT32_EPS = torch.finfo(torch.float32).eps


@dataclass(eq=False)
class Norm:
    """A normalisation over the last axis, with fp32 statistics.

    `kind` is `"layer"`, n = (x - mean) / sqrt(variance + eps), or `"rms"`,
    n = x / sqrt(mean(x²) + eps). `"rms_by_mean"` is the same with the order of addition of
    `x.pow(2).mean(-1)`, as in a norm that is written out by hand. With `[z]` for z rounded,
    `rounding` is one of:

    - `"output"`: `[n·weight + bias]`, as in `torch.nn`.
    - `"before_weight"`: `[[[n]·weight] + bias]`, as in diffusers' `RMSNorm`. An fp32 weight keeps
      the result in fp32.
    - `"fp32"`: `n·weight + bias` stays in fp32 into the next stage, as in Wan's blocks.

    `width` says how many elements share their statistics, where no weight or bias says it. With
    `plus_one`, the weight is used as `[1 + weight]`. With `plus_one="fp32"` that sum is not
    rounded, as in Gemma's norm.
    """

    kind: str
    eps: float = 1e-6
    weight: Tensor | None = None
    bias: Tensor | None = None
    rounding: str = "output"
    width: int | None = None
    plus_one: bool | str = False

    def __post_init__(self) -> None:
        if self.kind not in _KINDS or self.rounding not in _ROUNDINGS:
            check_choice("kind", self.kind, _KINDS)
            check_choice("rounding", self.rounding, _ROUNDINGS)
        if not isinstance(self.eps, (float, int, Real)) or not self.eps >= 0:
            raise ValueError(f"eps is {self.eps!r}; expected a number that is 0 or more")
        if isinstance(self.plus_one, str):
            check_choice("plus_one", self.plus_one, ("fp32",))
            if self.kind != "rms_by_mean" or self.rounding == "before_weight":
                raise ValueError(
                    f"plus_one is 'fp32' with kind {self.kind!r} and rounding {self.rounding!r}; "
                    "expected kind 'rms_by_mean', and rounding 'output' or 'fp32'"
                )

    @property
    def factor(self) -> Tensor | None:
        """What the normalised values are multiplied by."""
        if self.weight is None or not self.plus_one:
            return self.weight
        return 1 + (at_least_float32(self.weight) if self.plus_one == "fp32" else self.weight)

    @property
    def by_mean(self) -> bool:
        """Whether it is written out with `mean`, rather than one of PyTorch's own kernels."""
        return self.kind == "rms_by_mean" or (self.kind, self.rounding) == ("rms", "before_weight")

    @property
    def weighted_dtype(self) -> torch.dtype:
        """That of its product with the weight."""
        rounds_first = self.rounding == "before_weight" and self.weight is not None
        return self.weight.dtype if rounds_first else torch.float32  # type: ignore[union-attr]

    def uses_twice(self, dtype: torch.dtype) -> bool:
        """Whether it reads an input of that dtype twice, which then gets two terms of gradient."""
        return self.by_mean and (self.rounding == "before_weight" or dtype == torch.float32)

    @classmethod
    def of(cls, module: nn.Module) -> "Norm":
        """The norm of a torch or diffusers module, sharing its present parameters.

        diffusers' `FP32LayerNorm` gives `rounding="fp32"`.
        """
        reader = READERS.get((type(module).__module__, type(module).__name__))
        if reader is None:
            raise TypeError(
                f"module is a {type(module).__qualname__}; expected torch's LayerNorm or RMSNorm, "
                "or diffusers' RMSNorm or FP32LayerNorm. Describe any other norm yourself: "
                'Norm("layer", eps, weight, bias) for F.layer_norm, Norm("rms", eps, weight) for '
                'F.rms_norm, or Norm("rms", eps, weight, rounding="before_weight") for '
                "weight * (x * rsqrt(x.float().pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype)"
            )
        norm = reader(module)
        if norm is None:
            raise ValueError(f"module is {module}; expected a single axis to normalise over")
        return norm


Reader = Callable[[Any], Norm | None]
"""Gives a module's norm, or None if it spans several axes."""


def _reader(kind: str, rounding: str, shape_name: str = "normalized_shape") -> Reader:
    """It runs for each norm of each step, so it avoids `getattr` and `Norm`'s own checks."""
    is_diffusers_rms = rounding == "before_weight"
    biased = kind == "layer" or is_diffusers_rms

    def read(module: Any) -> Norm | None:
        own, shape, norm = module._parameters, getattr(module, shape_name), object.__new__(Norm)
        norm.weight = own["weight"] if "weight" in own else module.weight  # noqa: SIM401
        norm.bias = None
        if biased and not (is_diffusers_rms and norm.weight is None):  # It would ignore its bias.
            norm.bias = own["bias"] if "bias" in own else module.bias  # noqa: SIM401
        norm.kind, norm.rounding, norm.width, norm.plus_one = kind, rounding, shape[0], False
        norm.eps = _FLOAT32_EPS if module.eps is None else module.eps
        return norm if len(shape) == 1 else None

    return read


def read_written_out(module: Any) -> Norm | None:
    """The RMS norm that each model of transformers has a copy of."""
    own, norm = module._parameters, object.__new__(Norm)
    weight = own["weight"] if "weight" in own else module.weight  # noqa: SIM401
    norm.kind, norm.eps, norm.weight, norm.bias = "rms", module.variance_epsilon, weight, None
    norm.rounding, norm.width, norm.plus_one = "before_weight", weight.numel(), False
    return norm if weight.ndim == 1 else None


READERS: dict[tuple[str, str], Reader] = {
    (nn.LayerNorm.__module__, "LayerNorm"): _reader("layer", "output"),
    (nn.RMSNorm.__module__, "RMSNorm"): _reader("rms", "output"),
    ("diffusers.models.normalization", "FP32LayerNorm"): _reader("layer", "fp32"),
    ("diffusers.models.normalization", "RMSNorm"): _reader("rms", "before_weight", "dim"),
}
"""The known norms by module and class name, so that none is imported. A family may add its own."""


NormFields = tuple[Tensor | None, Tensor | None, str, float, str, int | None]
NO_NORM: NormFields = (None, None, "", 0.0, "", None)


def to_fields(name: str, norm: Norm) -> NormFields:
    """Weight, bias, kind, eps, rounding and width: a registered op takes no objects."""
    if not isinstance(norm, Norm):
        raise TypeError(f"{name} is a {type(norm).__name__}; expected a Norm, as from Norm.of")
    # A field of its own would cost every call.
    kind = norm.kind + _PLUS_ONE.get(norm.plus_one, "+1") if norm.plus_one else norm.kind
    return norm.weight, norm.bias, kind, float(norm.eps), norm.rounding, norm.width


def from_fields(
    weight: Tensor | None,
    bias: Tensor | None,
    kind: str,
    eps: float,
    rounding: str,
    width: int | None,
) -> Norm | None:
    plain, _, suffix = kind.partition("+")
    plus_one = _BY_SUFFIX[suffix] if suffix else False
    return Norm(plain, eps, weight, bias, rounding, width, plus_one) if kind else None


def check_parameters(prefix: str, norm: Norm, width: int) -> None:
    for name, parameter in (("weight", norm.weight), ("bias", norm.bias)):
        if parameter is not None:
            check_float(prefix + name, parameter)
            if tuple(parameter.shape) != (width,):
                raise ValueError(
                    f"{prefix}{name} has shape {list(parameter.shape)}; expected [{width}]"
                )
    # diffusers' RMSNorm takes rows of any width if it has no weight, so its `Norm` does too.
    if norm.width not in (None, width) and norm.rounding != "before_weight":
        raise ValueError(
            f"{prefix or 'norm.'}width is {norm.width}; expected {width}, like the rows"
        )


def _reciprocal_deviation(x: Tensor, eps: float) -> Tensor:
    return torch.rsqrt(at_least_float32(x).pow(2).mean(-1, keepdim=True) + eps)


def normalise(x: Tensor, norm: Norm, again: Tensor | None = None) -> Tensor:
    """The reference. Its dtype is the one that the next stage sees.

    `again` is x for the statistics of a norm that uses it twice.
    """
    weight, bias, width = norm.factor, norm.bias, [int(x.shape[-1])]  # rms_norm fails on a symbol.
    if norm.kind == "rms_by_mean" and norm.rounding != "before_weight":
        y = at_least_float32(x)
        y = y * _reciprocal_deviation(y if again is None else again, norm.eps)
        y = y if weight is None else y * weight
        y = y if bias is None else y + bias
        return y.to(x.dtype) if norm.rounding == "output" else y
    if norm.rounding == "before_weight":
        if norm.kind == "layer":
            y = F.layer_norm(x, width, eps=norm.eps)
        else:
            y = x * _reciprocal_deviation(x if again is None else again, norm.eps)
        y = y.to(x.dtype) if weight is None else y.to(weight.dtype) * weight
        return y if bias is None else y + bias

    if x.is_meta:  # Meta tensors stand for a GPU's here, whose norms give contiguous results.
        x = x.contiguous()
    dtype = x.dtype
    mixed = (weight is not None and weight.dtype != dtype) or (
        bias is not None and (bias.dtype != dtype or norm.kind == "rms")
    )
    widened = mixed or norm.rounding == "fp32"
    if widened:
        x = at_least_float32(x)
        weight, bias = (None if p is None else p.to(x.dtype) for p in (weight, bias))
    if norm.kind == "layer":
        y = F.layer_norm(x, width, weight, bias, norm.eps)
    else:
        y = F.rms_norm(x, width, weight, norm.eps)
        y = y if bias is None else y + bias
    return y.to(dtype) if widened and norm.rounding == "output" else y


def normalised_dtype(dtype: torch.dtype, norm: Norm | None) -> torch.dtype:
    """That of `normalise`, for an input of that dtype."""
    if norm is None or norm.rounding == "output":
        return dtype
    if norm.rounding == "fp32":
        return torch.promote_types(dtype, torch.float32)
    dtype = dtype if norm.weight is None else norm.weight.dtype
    return dtype if norm.bias is None else torch.promote_types(dtype, norm.bias.dtype)


def norm_gradients(
    x: Tensor,
    norm: Norm,
    dy: Tensor,
    earlier: Tensor | None = None,
    again: bool = False,
    for_weight: bool = False,
) -> list[Tensor]:
    """Autograd's, added to an `earlier` one. Then x's second term and the weight's, if asked."""
    inputs = [x] * (1 + again)
    if for_weight and (weight := norm.factor) is not None:
        inputs.append(weight.to(norm.weighted_dtype).expand(x.shape))

    def forward(x: Tensor, *others: Tensor) -> list[Tensor]:
        own = replace(norm, weight=others[-1], plus_one=False) if for_weight else norm
        return [normalise(x, own, others[0] if again else None), x][: len(gradients)]

    gradients = [dy] if earlier is None else [dy, earlier]
    return pulled_back(forward, inputs, gradients)
