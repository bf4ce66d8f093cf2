"""Models that have no recipes, at their published sizes, for the compile backend."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from ditfuse.samples.calls import Config, Maker
from ditfuse.samples.denoisers import Sample


class Block(nn.Module):
    """A block as a researcher might write it, from PyTorch's own layers."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.modulation = heads, nn.Linear(width, 6 * width)
        self.norm = nn.LayerNorm(width, eps=1e-6, elementwise_affine=False)
        self.q_norm, self.k_norm = nn.RMSNorm(width // heads), nn.RMSNorm(width // heads)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 6 * width), nn.Linear(3 * width, width)

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        parameters = self.modulation(F.silu(time))[:, None].chunk(6, -1)
        scale, shift, gate, mlp_scale, mlp_shift, mlp_gate = parameters
        y = self.qkv(self.norm(x) * (1 + scale) + shift)
        q, k, v = y.unflatten(-1, (3, self.heads, -1)).unbind(2)
        q, k, v = (z.transpose(1, 2) for z in (self.q_norm(q), self.k_norm(k), v))
        x = x + gate * self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        a, b = self.up(self.norm(x) * (1 + mlp_scale) + mlp_shift).chunk(2, -1)
        return x + mlp_gate * self.down(F.silu(a) * b)


def _sana(make: Maker, config: Any) -> Config:
    return {
        "hidden_states": make.noise(config.in_channels, *make.grid[1:]),
        "encoder_hidden_states": make.noise(make.text, config.caption_channels),
        "encoder_attention_mask": make.text_mask(),
    }


def _cogvideox(make: Maker, config: Any) -> Config:
    angles = make.tokens(config.attention_head_dim // 2)[0].float().repeat_interleave(2, -1)
    return {
        "hidden_states": make.video(config.in_channels).transpose(1, 2),
        "encoder_hidden_states": make.noise(make.text, config.text_embed_dim),
        "image_rotary_emb": (angles.cos(), angles.sin()),
    }


def _lumina2(make: Maker, config: Any) -> Config:
    return {
        "hidden_states": make.picture(config.in_channels),
        "encoder_hidden_states": make.noise(make.text, config.cap_feat_dim),
        "encoder_attention_mask": make.text_mask(),
    }


def _ltx_video(make: Maker, config: Any) -> Config:
    return {
        "hidden_states": make.tokens(config.in_channels),
        "encoder_hidden_states": make.noise(make.text, config.caption_channels),
        "encoder_attention_mask": make.text_mask(),
        **dict(zip(("num_frames", "height", "width"), make.grid)),
    }


OTHERS = {
    "sana": Sample(
        "Sana 1.6B",
        "SanaTransformer2DModel",
        {"num_layers": 20},
        (1, 32, 32),
        300,
        _sana,
        {
            "num_attention_heads": 4,
            "num_cross_attention_heads": 2,
            "cross_attention_head_dim": 64,
            "cross_attention_dim": 128,
            "caption_channels": 32,
        },
    ),
    "cogvideox": Sample(
        "CogVideoX 5B",
        "CogVideoXTransformer3DModel",
        {"num_attention_heads": 48, "num_layers": 42, "use_rotary_positional_embeddings": True},
        (13, 30, 45),
        226,
        _cogvideox,
        {"num_attention_heads": 2, "text_embed_dim": 32, "time_embed_dim": 32},
    ),
    "lumina2": Sample(
        "Lumina 2",
        "Lumina2Transformer2DModel",
        {"num_layers": 26, "num_refiner_layers": 2, "cap_feat_dim": 2304},
        (1, 64, 64),
        256,
        _lumina2,
        {"hidden_size": 192, "num_attention_heads": 2, "num_kv_heads": 1, "cap_feat_dim": 32},
        time_scale=1.0,
    ),
    "ltx-video": Sample(
        "LTX-Video 2B",
        "LTXVideoTransformer3DModel",
        {"num_layers": 28},
        (21, 16, 22),
        128,
        _ltx_video,
        {"num_attention_heads": 2, "cross_attention_dim": 128, "caption_channels": 32},
    ),
}
