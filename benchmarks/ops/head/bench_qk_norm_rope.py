import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.support.op_case import OpCase, Peer, noise, sglang
from ditfuse.ops.head.qk_norm_rope import apply_rope, qk_norm_rope
from ditfuse.ops.norm import Norm
from ditfuse.ops.rope import Rope


def tables(*shape: int, repeat: int = 2) -> list[Tensor]:
    angles = noise(*shape, dtype=torch.float32).repeat_interleave(repeat, -1)
    return [angles.cos(), angles.sin()]


def qk(tokens: int, heads: int, norm_width: int) -> list[Tensor]:
    return [*noise(2, 1, tokens, heads, 128), *noise(2, norm_width)]


def turn(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.unflatten(-1, (-1, 2)).unbind(-1)
    swapped = torch.stack([-b, a], -1).flatten(-2)
    return (x.float() * cos[:, None] + swapped.float() * sin[:, None]).to(x.dtype)


def rms(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x.view(-1, len(weight)), weight.shape, weight, 1e-6).view(x.shape)


def eager_flux(q: Tensor, k: Tensor, wq: Tensor, wk: Tensor, *rope: Tensor) -> list[Tensor]:
    return [turn(rms(q, wq), *rope), turn(rms(k, wk), *rope)]


def eager_qwen(x: Tensor, weight: Tensor, freqs: Tensor) -> Tensor:
    x = (x * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype) * weight
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * freqs[:, None]).flatten(-2).to(x.dtype)


def eager_ltx(x: Tensor, weight: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = rms(x, weight).float().chunk(2, -1)
    return torch.cat([torch.addcmul(a * cos, -sin, b), torch.addcmul(b * cos, sin, a)], -1).to(
        x.dtype
    )


def keywords(
    q: Tensor, k: Tensor, wq: Tensor, wk: Tensor, rope: Rope, rounding: str = "output"
) -> dict[str, object]:
    q_norm, k_norm = Norm("rms", 1e-6, wq, None, rounding), Norm("rms", 1e-6, wk, None, rounding)
    return {"q": q, "k": k, "q_norm": q_norm, "k_norm": k_norm, "rope": rope}


def matrices(cos: Tensor, sin: Tensor) -> Tensor:
    cos, sin = cos[:, ::2], sin[:, ::2]
    return torch.stack([cos, -sin, sin, cos], -1).unflatten(-1, (2, 2))[None, :, None]


CASES = [
    OpCase(
        "QK-norm + RoPE, 4608 × 24 × 128",
        lambda: qk(4608, 24, 128) + tables(4608, 64),
        qk_norm_rope,
        eager_flux,
        sglang(
            "flux2_strided_qknorm_rope",
            lambda *t: (*t[:4], torch.cat([t[4][:, ::2], t[5][:, ::2]], -1), 1e-6),
        )
        | {
            "comfy-kitchen": Peer(
                "comfy_kitchen:rms_rope", lambda *t: (*t[:2], matrices(*t[4:]), *t[2:4])
            )
        },
        keywords=lambda *t: keywords(*t[:4], Rope(*t[4:])),
    ),
    OpCase(
        "QK-norm + complex RoPE, 4224 × 30 × 128",
        lambda: [*qk(4224, 30, 128), torch.complex(*tables(4224, 64, repeat=1))],
        qk_norm_rope,
        lambda q, k, wq, wk, freqs: [eager_qwen(q, wq, freqs), eager_qwen(k, wk, freqs)],
        keywords=lambda *t: keywords(*t[:4], Rope.from_complex(t[4]), "before_weight"),
    ),
    OpCase(
        "QK-norm across heads + RoPE, 32760 × 12 × 128",
        lambda: qk(32760, 12, 1536) + tables(32760, 64),
        qk_norm_rope,
        eager_flux,
        keywords=lambda *t: keywords(*t[:4], Rope(*t[4:])),
    ),
    OpCase(
        "QK-norm across heads + RoPE, 32760 × 40 × 128",
        lambda: qk(32760, 40, 5120) + tables(32760, 64),
        qk_norm_rope,
        eager_flux,
        keywords=lambda *t: keywords(*t[:4], Rope(*t[4:])),
    ),
    OpCase(
        "QK-norm across heads + half RoPE per head, 6144 × 32 × 128",
        lambda: qk(6144, 32, 4096) + tables(1, 6144, 32, 64, repeat=1),
        qk_norm_rope,
        lambda q, k, wq, wk, *rope: [eager_ltx(q, wq, *rope), eager_ltx(k, wk, *rope)],
        keywords=lambda *t: keywords(*t[:4], Rope(*t[4:], "half", rounding="addcmul")),
    ),
    OpCase(
        "RoPE, 4608 × 24 × 128",
        lambda: [noise(1, 4608, 24, 128), *tables(4608, 64)],
        apply_rope,
        turn,
        sglang(
            "apply_rotary_embedding", lambda x, *rope: (x, *(t[:, ::2].contiguous() for t in rope))
        )
        | {
            "comfy-kitchen": Peer(
                "comfy_kitchen:apply_rope1", lambda x, *rope: (x, matrices(*rope))
            )
        },
        keywords=lambda x, cos, sin: {"x": x, "rope": Rope(cos, sin)},
    ),
]
