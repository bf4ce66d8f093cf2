"""Takes a norm module's work into a kernel, if that does all that its call would do."""

from torch import Tensor, nn

from ditfuse.ops.norm import Norm, reader_of
from ditfuse.ops.row.call import MODULATE, row_fields
from ditfuse.patching.arguments import Floats
from ditfuse.patching.recipe import Declined, note_called
from ditfuse.patching.skipping import Reviewed, may_skip
from ditfuse.runtime.call import KERNEL_DTYPES

Reviewed(nn, "LayerNorm", reviewed="9c0098cf")
Reviewed(nn, "RMSNorm", reviewed="70bf1466")


def norm_for(module: nn.Module, x: Tensor) -> Norm | None:
    """The `Norm` that gives `module(x)` in x's dtype, if there is one. NPUs have their own."""
    reader = reader_of(type(module))
    norm = reader(module) if reader else None
    dtype = x.dtype
    if norm is None or norm.width != x.shape[-1] or dtype not in KERNEL_DTYPES:
        return None
    for parameter in (norm.weight, norm.bias):
        if parameter is not None and parameter.dtype != dtype and norm.rounding != "fp32":
            return None
    return norm if x.is_cuda or x.device.type != "npu" else None


def fusable(module: nn.Module, x: Tensor, upcast: bool = False) -> Norm | None:
    """The norm for a kernel to apply to `x`, or to `x.float()` with `upcast`, or else None."""
    norm = norm_for(module, x) if may_skip(module, type(module)) else None
    if norm is None:
        note_called(module)
        return None
    return norm if (norm.rounding == "fp32") == upcast else None


def absorb(
    module: nn.Module | None, x: Tensor, head_major: bool = False
) -> tuple[Tensor, Norm | None]:
    """`x` and the norm for a kernel to apply, or else `module(x)` and None.

    `head_major` says that stock gives the module `[B, H, S, d]`, which its hooks must then see.
    """
    if module is None:
        return x, None
    if norm := fusable(module, x):
        return x, norm
    return module(x.transpose(1, 2)).transpose(1, 2) if head_major else module(x), None


def norm_alone(module: nn.Module, x: Floats, /) -> Tensor | Declined:
    """A norm that is called after all, for its hooks or by stock code, is still one kernel."""
    if norm := norm_for(module, x):
        return MODULATE(row_fields(x, norm=norm, dtype=x.dtype, as_eager=True), (None,))[0]
    return Declined("its weight or its input is not of a dtype and width that the recipe knows")
