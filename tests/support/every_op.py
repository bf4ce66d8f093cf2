"""One call of each public op, on `x` of shape `[B, S, C]`, for tests that hold for them all."""

from ditfuse.ops.activation import geglu, gelu, glu, silu, swiglu
from ditfuse.ops.channel.group_norm import group_norm
from ditfuse.ops.head.qk_norm_rope import apply_rope, qk_norm_rope
from ditfuse.ops.layout import heads_to_tokens, slice_scatter, strided_copy, tokens_to_heads, tril
from ditfuse.ops.norm import Norm
from ditfuse.ops.rope import Rope
from ditfuse.ops.row.modulate import gated_residual, modulate, residual_modulate
from ditfuse.ops.row.plain_norms import layer_norm, rms_norm


def heads(x):
    return x.unflatten(-1, (2, x.shape[-1] // 2))


def rope(x):
    return Rope(*heads(x).unbind(-2))


def pair(out):
    return None if out is None else (out, None)


# `w` is a parameter of shape [C].
EVERY_OP = {
    "layer_norm": lambda x, w, out=None: layer_norm(x, w, w, out=out),
    "rms_norm": lambda x, w, out=None: rms_norm(x, w, out=out),
    "modulate": lambda x, w, out=None: modulate(x, w, 0.5, norm=Norm("layer"), out=out),
    "gated_residual": lambda x, w, out=None: gated_residual(x, x, w, out=out),
    "residual_modulate": lambda x, w, out=None: residual_modulate(
        x, x, w, w, norm=Norm("rms"), out=pair(out)
    ),
    "apply_rope": lambda x, w, out=None: apply_rope(heads(x), rope(x), out=out),
    "qk_norm_rope": lambda x, w, out=None: qk_norm_rope(
        heads(x), heads(x), q_norm=Norm("rms", weight=w), rope=rope(x), out=pair(out)
    ),
    "swiglu": lambda x, w, out=None: swiglu(x, out=out),
    "geglu": lambda x, w, out=None: geglu(x, w, out=out),
    "gelu": lambda x, w, out=None: gelu(x, approximate="tanh", out=out),
    "glu": lambda x, w, out=None: glu(x, w, out=out),
    "silu": lambda x, w, out=None: silu(x, out=out),
    "group_norm": lambda x, w, out=None: group_norm(
        x.reshape(-1, 4, x.shape[-1] // 4), 2, w[:4], w[:4], activation="silu", out=out
    ),
    "tokens_to_heads": lambda x, w, out=None: tokens_to_heads(x, 2, out=out),
    "heads_to_tokens": lambda x, w, out=None: heads_to_tokens(heads(x), out=out),
    "strided_copy": lambda x, w, out=None: strided_copy(
        x, x.new_empty(x.shape) if out is None else out
    ),
    "slice_scatter": lambda x, w, out=None: slice_scatter(x, x[:, :1], 1, -1, out=out),
    "tril": lambda x, w, out=None: tril(x, 2, out=out),
}


def first(result):
    return result[0] if isinstance(result, tuple) else result
