"""The ops as recipes use them: on a block's modules, which may have to be called themselves."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ditfuse.ops.activation import gelu
from ditfuse.ops.layout import strided_copy
from ditfuse.ops.norm import Norm
from ditfuse.ops.row.modulate import gated_residual, modulate, residual_modulate
from ditfuse.patching.forwards import untouched
from ditfuse.patching.recipe import may_bypass, note_called

_NORM_CLASSES = ("LayerNorm", "RMSNorm", "FP32LayerNorm")


def keeps_dtype(norm: Norm, x: Tensor) -> bool:
    """Whether the module's result has x's dtype and our formula. NPUs have a norm of their own."""
    matching = norm.weight is None or norm.weight.dtype == x.dtype
    return (matching or norm.rounding == "fp32") and (x.is_cuda or x.device.type != "npu")


def _fusable(module: nn.Module, x: Tensor, upcast: bool) -> Norm | None:
    if not may_bypass(module) or type(module).__name__ not in _NORM_CLASSES:
        return None
    norm = Norm.of(module)
    return norm if keeps_dtype(norm, x) and (norm.rounding == "fp32") == upcast else None


def absorb(
    module: nn.Module | None, x: Tensor, head_major: bool = False
) -> tuple[Tensor, Norm | None]:
    """`x` and the norm for a kernel to apply, or else `module(x)` and None.

    `head_major` says that stock gives the module `[B, H, S, d]`, which its hooks must then see.
    """
    if module is None:
        return x, None
    if norm := _fusable(module, x, upcast=False):
        return x, norm
    return module(x.transpose(1, 2)).transpose(1, 2) if head_major else module(x), None


def per_sample(*parameters: Tensor) -> Sequence[Tensor]:
    """Parameters fit to meet `[B, S, D]`. Only `[B, D]` ones of several samples need new views."""
    if parameters[0].dim() != 2 or parameters[0].shape[0] == 1:
        return parameters
    return [parameter.unsqueeze(1) for parameter in parameters]


def modulated(
    module: nn.Module,
    x: Tensor,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    *,
    upcast: bool = False,
    **options: Any,
) -> Tensor:
    """`modulate` after a norm module. `upcast` feeds that fp32, and rounds once at the end."""
    if norm := _fusable(module, x, upcast):
        return modulate(x, scale, shift, norm=norm, **options)
    return _modulated_apart(module, x, scale, shift, upcast, options)


def _modulated_apart(
    module: nn.Module,
    x: Tensor,
    scale: Tensor | None,
    shift: Tensor | None,
    upcast: bool,
    options: dict[str, Any],
) -> Tensor:
    y = module(x.float() if upcast else x)
    y = y if scale is None else modulate(y, scale, shift, **options)
    return y.to(x.dtype) if upcast else y


def residual_modulated(
    x: Tensor,
    update: Tensor,
    gate: Tensor | None,
    module: nn.Module,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    *,
    upcast: bool = False,
    update_norm: Norm | None = None,
    gate_table: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """`gated_residual`, then `modulated`: in one kernel if the norm module allows."""
    branch: Any = {"update_norm": update_norm, "gate_table": gate_table}
    if norm := _fusable(module, x, upcast):
        return residual_modulate(x, update, gate, scale, shift, norm=norm, **branch, **options)
    x = gated_residual(x, update, gate, index=options.get("index"), **branch)
    return x, _modulated_apart(module, x, scale, shift, upcast, options)


def feed_forward(
    x: Tensor,
    attended: Tensor,
    norm: nn.Module,
    mlp: Callable[[Tensor], Tensor],
    parameters: Sequence[Tensor],
    *,
    index: Tensor | None = None,
    clip: bool = False,
) -> Tensor:
    """A stream's way from attention to the end of a double block."""
    gate, shift, scale, mlp_gate = per_sample(*parameters) if index is None else parameters
    x, y = residual_modulated(x, attended, gate, norm, scale, shift, index=index)
    return gated_residual(x, mlp(y), mlp_gate, index=index, clip=clip)


def attention_beside_mlp(block: Any, x: Tensor, attention: Callable[[Tensor], Tensor]) -> Tensor:
    """A single block's `proj_out([attention(x), gelu(proj_mlp(x))])`, without the concatenation."""
    hidden, activation = block.proj_mlp(x), block.act_mlp
    # Tensor parallelism narrows the attention's share as it narrows the MLP's.
    width = x.shape[-1] * hidden.shape[-1] // getattr(block, "mlp_hidden_dim", hidden.shape[-1])
    both = hidden.new_empty(*hidden.shape[:-1], width + hidden.shape[-1])
    if untouched(activation, nn.GELU):
        gelu(hidden, approximate=activation.approximate, out=both[..., width:])
    else:
        note_called(activation)
        strided_copy(activation(hidden), both[..., width:])
    del hidden
    strided_copy(attention(x), both[..., :width])
    return block.proj_out(both)


def is_idle(module: nn.Module) -> bool:
    """Whether it is a dropout that does nothing, and whose call is not worth the host's time."""
    return not module.training and untouched(module, nn.Dropout)


def joined(first: Tensor, second: Tensor) -> Tensor:
    """Two `[B, S, D]` streams as one, without a copy if an earlier block left them side by side."""
    batch, tokens, width = first.shape[0], first.shape[1] + second.shape[1], first.shape[2]
    strides = (tokens * width, width, 1)
    if (
        not torch.compiler.is_compiling()
        and type(first) is type(second) is Tensor
        and first.stride() == second.stride() == strides
        and (first.dtype, batch) == (second.dtype, second.shape[0])
        and first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()
        and second.storage_offset() == first.storage_offset() + first.shape[1] * width
    ):
        return first.as_strided((batch, tokens, width), strides)
    return torch.cat([first, second], 1)


def choice_index(second: Tensor, x: Tensor) -> Tensor:
    """For each token of `x`, its sample's row in the `second` half of 2B rows or the first."""
    samples = torch.arange(x.shape[0], device=x.device)[:, None]
    return torch.add(samples, second, alpha=x.shape[0]).expand(x.shape[:2])


class Tabled:
    """Parameters `[B, S or 1, n, D]` to which the kernel adds a block's own `[n, D]` table."""

    def __init__(self, values: Tensor, table: Tensor) -> None:
        self._values, self._table = values.unbind(2), table.unbind(0)

    def __call__(self, **places: int) -> dict[str, Any]:
        """The keywords of an op: `gate=2` gives the third parameter as `gate` and `gate_table`."""
        keywords = {}
        for name, place in places.items():
            keywords[name], keywords[name + "_table"] = self._values[place], self._table[place]
        return keywords
