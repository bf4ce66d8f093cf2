"""Fused Triton kernels for diffusion models, with the same bits as eager PyTorch."""

from ditfuse import models  # noqa: F401  It fills the table of families.
from ditfuse.ops.activation import geglu, gelu, glu, silu, swiglu
from ditfuse.ops.channel.group_norm import group_norm
from ditfuse.ops.head.qk_norm_rope import apply_rope, qk_norm_rope
from ditfuse.ops.layout import heads_to_tokens, slice_scatter, strided_copy, tokens_to_heads, tril
from ditfuse.ops.norm import Norm
from ditfuse.ops.rope import Rope
from ditfuse.ops.row.modulate import gated_residual, modulate, residual_modulate
from ditfuse.ops.row.plain_norms import layer_norm, rms_norm
from ditfuse.patching.patcher import offload, patch, unpatch
from ditfuse.patching.reporting import Report, report
from ditfuse.patching.verification import verify
from ditfuse.runtime.choice import backend
from ditfuse.runtime.step import counting
from ditfuse.stored import _restore  # noqa: F401  Pickles name it here.

__version__ = "0.1.0"

Norm.__module__ = Report.__module__ = Rope.__module__ = __name__  # So that their files may move.

__all__ = [
    "Norm",
    "Report",
    "Rope",
    "apply_rope",
    "backend",
    "counting",
    "gated_residual",
    "geglu",
    "gelu",
    "glu",
    "group_norm",
    "heads_to_tokens",
    "layer_norm",
    "modulate",
    "offload",
    "patch",
    "qk_norm_rope",
    "report",
    "residual_modulate",
    "rms_norm",
    "silu",
    "slice_scatter",
    "strided_copy",
    "swiglu",
    "tokens_to_heads",
    "tril",
    "unpatch",
    "verify",
]
