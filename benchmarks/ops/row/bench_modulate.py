import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.support.op_case import OpCase, Peer, noise, sglang
from ditfuse.ops.norm import Norm
from ditfuse.ops.row.modulate import gated_residual, modulate, residual_modulate

LAYER, LAYER_FP32 = Norm("layer"), Norm("layer", rounding="fp32")


def inputs(tokens: int, width: int, streams: int, parameters: int) -> list[Tensor]:
    data = [noise(1, tokens, width) for _ in range(streams)]
    return data + [noise(1, 1, width) for _ in range(parameters)]


def eager_modulate(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], eps=1e-6) * (1 + scale) + shift


def eager_both(x: Tensor, y: Tensor, gate: Tensor, scale: Tensor, shift: Tensor) -> list[Tensor]:
    x = x + gate * y
    return [x, eager_modulate(x, scale, shift)]


def eager_wan(x: Tensor, scale: Tensor, shift: Tensor, *table: Tensor) -> Tensor:
    return eager_modulate(x.float(), table[0] + scale, table[1] + shift).to(x.dtype)


def eager_z_image(
    x: Tensor, y: Tensor, gate: Tensor, scale: Tensor, weight: Tensor
) -> list[Tensor]:
    def norm(z: Tensor) -> Tensor:
        return (z * torch.rsqrt(z.float().pow(2).mean(-1, keepdim=True) + 1e-5)).to(
            z.dtype
        ) * weight

    x = x + gate * norm(y)
    return [x, norm(x) * (1 + scale)]


def z_image_keywords(
    x: Tensor, y: Tensor, gate: Tensor, scale: Tensor, weight: Tensor
) -> dict[str, object]:
    norm = Norm("rms", 1e-5, weight, rounding="before_weight")
    return {"x": x, "update": y, "gate": gate, "scale": scale, "norm": norm, "update_norm": norm}


def norm_and_modulate(tokens: int, width: int) -> OpCase:
    return OpCase(
        f"LayerNorm + modulate, {tokens} × {width}",
        lambda: inputs(tokens, width, 1, 2),
        lambda x, scale, shift: modulate(x, scale, shift, norm=LAYER),
        eager_modulate,
        sglang("fused_layernorm_modulate_raw", lambda x, s, b: (x, s[:, 0], b[:, 0], 1e-6))
        | {"comfy-kitchen": Peer("comfy_kitchen:adaln")},
    )


CASES = [
    norm_and_modulate(4608, 3072),
    norm_and_modulate(46080, 3072),
    norm_and_modulate(4608, 6144),
    norm_and_modulate(32760, 1536),
    norm_and_modulate(8192, 2432),
    OpCase(
        "LayerNorm + modulate by index, 8192 × 3072",
        lambda: [noise(1, 8192, 3072), noise(2, 3072), noise(2, 3072), (noise(1, 8192) > 0).int()],
        lambda x, scale, shift, index: modulate(x, scale, shift, norm=LAYER, index=index),
        lambda x, scale, shift, index: eager_modulate(x, scale[index], shift[index]),
    ),
    OpCase(
        "fp32 LayerNorm + per-token modulate, 27280 × 3072",
        lambda: [*inputs(27280, 3072, 3, 0), *noise(2, 3072, dtype=torch.float32)],
        lambda x, s, b, t, u: modulate(x, s, b, norm=LAYER_FP32, scale_table=t, shift_table=u),
        eager_wan,
    ),
    OpCase(
        "residual + LayerNorm + modulate, 4608 × 3072",
        lambda: inputs(4608, 3072, 2, 3),
        lambda *tensors: residual_modulate(*tensors, norm=LAYER),
        eager_both,
    ),
    OpCase(
        "RMSNorm + residual + RMSNorm + modulate, 4224 × 3840",
        lambda: [*inputs(4224, 3840, 2, 2), noise(3840)],
        residual_modulate,
        eager_z_image,
        keywords=z_image_keywords,
    ),
    OpCase(
        "modulate, 4608 × 3072",
        lambda: inputs(4608, 3072, 1, 2),
        modulate,
        lambda x, scale, shift: x * (1 + scale) + shift,
        sglang("fuse_scale_shift_kernel"),
    ),
    OpCase(
        "gated residual, 4608 × 3072",
        lambda: inputs(4608, 3072, 2, 1),
        gated_residual,
        lambda x, y, gate: x + gate * y,
        sglang("residual_gate_add"),
    ),
]
