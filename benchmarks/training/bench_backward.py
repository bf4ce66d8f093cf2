import dataclasses
import functools

import torch
import torch.nn.functional as F
from diffusers.models.embeddings import apply_rotary_emb
from torch import Tensor

from benchmarks.support.op_case import noise
from benchmarks.support.training_case import BackwardCase
from ditfuse.ops.activation import geglu, gelu, swiglu
from ditfuse.ops.head.qk_norm_rope import apply_rope
from ditfuse.ops.norm import Norm
from ditfuse.ops.rope import Rope
from ditfuse.ops.row.modulate import gated_residual, modulate
from ditfuse.ops.row.plain_norms import layer_norm, rms_norm

TOKENS, WIDTH = 4608, 3072


def _rows() -> list[Tensor]:
    return [noise(1, TOKENS, WIDTH), noise(WIDTH), noise(WIDTH)]


def _heads() -> list[Tensor]:
    return [noise(1, TOKENS, 24, 128), noise(128), *noise(2, TOKENS, 128, dtype=torch.float32)]


def _by_hand(x: Tensor, weight: Tensor) -> Tensor:
    return (x * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype) * weight


_CASES = [
    BackwardCase(
        "LayerNorm, 4608 × 3072",
        _rows,
        layer_norm,
        lambda x, w, b: F.layer_norm(x, [WIDTH], w, b),
        passes=3,
        liger=("liger_kernel.ops.layer_norm:LigerLayerNormFunction", lambda *own: (*own, 1e-5)),
    ),
    BackwardCase(
        "RMSNorm, 4608 × 3072",
        _rows,
        lambda x, w, _: rms_norm(x, w),
        lambda x, w, _: F.rms_norm(x, [WIDTH], w, 1e-6),
        passes=3,
        liger=("liger_kernel.ops.rms_norm:LigerRMSNormFunction", lambda x, w, _: (x, w, 1e-6)),
    ),
    BackwardCase(
        "LayerNorm and modulation, 4608 × 3072",
        _rows,
        functools.partial(modulate, norm=Norm("layer")),
        lambda x, scale, shift: F.layer_norm(x, [WIDTH], eps=1e-6) * (1 + scale) + shift,
        passes=3,
    ),
    BackwardCase(
        "Gated residual, 4608 × 3072",
        lambda: [*noise(2, 1, TOKENS, WIDTH), noise(WIDTH)],
        gated_residual,
        lambda x, y, gate: x + gate * y,
        passes=2,
        streams=2,
    ),
    BackwardCase(
        "RMSNorm and RoPE, 4608 × 24 × 128",
        _heads,
        lambda x, w, *tables: apply_rope(x, Rope(*tables), norm=Norm("rms", weight=w)),
        lambda x, w, *tables: apply_rotary_emb(
            F.rms_norm(x, [128], w, 1e-6), tables, sequence_dim=1
        ),
        passes=3 + 1 / 6,
    ),
    BackwardCase(
        "diffusers' RMSNorm and RoPE, 4608 × 24 × 128",
        _heads,
        lambda x, w, *tables: apply_rope(
            x, Rope(*tables), norm=Norm("rms", weight=w, rounding="before_weight")
        ),
        lambda x, w, *tables: apply_rotary_emb(_by_hand(x, w), tables, sequence_dim=1),
        passes=3 + 1 / 6,
    ),
    BackwardCase(
        "SwiGLU, 4608 × 9216",
        lambda: [*noise(2, TOKENS, 9216)],
        swiglu,
        lambda gate, up: F.silu(gate) * up,
        passes=5,
        streams=2,
        liger=("liger_kernel.ops.swiglu:LigerSiLUMulFunction", lambda *own: own),
    ),
    BackwardCase(
        "GEGLU tanh, 4608 × 12288",
        lambda: [*noise(2, TOKENS, 12288)],
        functools.partial(geglu, approximate="tanh"),
        lambda gate, up: F.gelu(gate, approximate="tanh") * up,
        passes=5,
        streams=2,
        liger=("liger_kernel.ops.geglu:LigerGELUMulFunction", lambda *own: own),
    ),
    BackwardCase(
        "GELU tanh, 4608 × 12288",
        lambda: [noise(TOKENS, 12288)],
        functools.partial(gelu, approximate="tanh"),
        functools.partial(F.gelu, approximate="tanh"),
        passes=3,
    ),
]
CASES = [dataclasses.replace(case, name=f"{case.name}, backward") for case in _CASES]
