"""The models on which the compile backend is tested and timed, unpatched."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from ditfuse.samples.calls import Config, Maker
from ditfuse.samples.denoisers import SAMPLES, Sample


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


def _lumina2(make: Maker, config: Any) -> Config:
    return {
        "hidden_states": make.picture(config.in_channels),
        "encoder_hidden_states": make.noise(make.text, config.cap_feat_dim),
        "encoder_attention_mask": make.text_mask(),
    }


OTHERS = {
    "sana": SAMPLES["sana"],
    "cogvideox": SAMPLES["cogvideox"],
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
    "ltx-video": SAMPLES["ltx"],
}
