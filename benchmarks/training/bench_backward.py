import dataclasses
import functools
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models.embeddings import apply_rotary_emb
from torch import Tensor

from benchmarks.support import timing
from benchmarks.support.op_case import noise
from benchmarks.support.training_case import BackwardCase
from ditfuse.ops.activation import geglu, gelu, swiglu
from ditfuse.ops.head.qk_norm_rope import apply_rope
from ditfuse.ops.low_rank.backward import LOW_RANK_BACKWARD, LowRankBackward
from ditfuse.ops.norm import Norm
from ditfuse.ops.rope import Rope
from ditfuse.ops.row.modulate import gated_residual, modulate
from ditfuse.ops.row.plain_norms import layer_norm, rms_norm
from ditfuse.runtime.evidence import agree
from ditfuse.runtime.reference import evaluate

TOKENS, WIDTH = 4608, 3072


def _rows() -> list[Tensor]:
    return [noise(1, TOKENS, WIDTH), noise(WIDTH), noise(WIDTH)]


def _heads() -> list[Tensor]:
    return [noise(1, TOKENS, 24, 128), noise(128), *noise(2, TOKENS, 128, dtype=torch.float32)]


def _by_hand(x: Tensor, weight: Tensor) -> Tensor:
    return (x * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype) * weight


@dataclasses.dataclass
class TermsCase:
    """Adds the terms of a rank-16 adapter and its base to their input's gradient."""

    name: str
    width: int
    dtype: torch.dtype
    has_earlier: bool

    def _call(self) -> LowRankBackward:
        earlier = noise(TOKENS, self.width, dtype=self.dtype) if self.has_earlier else None
        terms = noise(TOKENS, self.width), noise(TOKENS, 16), noise(16, self.width)
        return LowRankBackward(*terms, earlier, self.dtype)

    def run(self) -> dict[str, Any]:
        moved = TOKENS * self.width * (2 + self.dtype.itemsize * (1 + self.has_earlier))
        calls = [self._call() for _ in range(timing.rotations(moved))]
        ways = {"ditfuse": lambda call: LOW_RANK_BACKWARD(call, (None,)), "eager": evaluate}
        contenders = {
            name: {
                "same_bits": agree(way(calls[0]), evaluate(calls[0])),
                "device_us": timing.device_time([functools.partial(way, own) for own in calls]),
            }
            for name, way in ways.items()
        }
        return {"kind": "backward", "copy_us": timing.copy_time(moved), "contenders": contenders}


_CASES: list[Any] = [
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
    TermsCase("A LoRA's input, 4608 × 12288", 12288, torch.bfloat16, has_earlier=False),
    TermsCase("A LoRA's fp32 input with later uses, 4608 × 3072", WIDTH, torch.float32, True),
]
CASES = [dataclasses.replace(case, name=f"{case.name}, backward") for case in _CASES]
