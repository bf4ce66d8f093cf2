"""A DiT block written on ditfuse's ops, beside its eager twin. Both give the same bits."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import ditfuse
from ditfuse import Norm, Rope


class EagerBlock(nn.Module):
    def __init__(self, width: int, head_size: int) -> None:
        super().__init__()
        self.head_size = head_size
        self.modulation = nn.Linear(width, 6 * width)
        self.norm = nn.LayerNorm(width, eps=1e-6, elementwise_affine=False)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.q_norm, self.k_norm = nn.RMSNorm(head_size, 1e-6), nn.RMSNorm(head_size, 1e-6)
        self.up, self.down = nn.Linear(width, 6 * width), nn.Linear(3 * width, width)

    def project(self, x: Tensor) -> tuple[Tensor, ...]:
        return self.qkv(x).unflatten(-1, (3, -1, self.head_size)).unbind(2)

    def attend(self, *qkv: Tensor) -> Tensor:
        y = F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in qkv))
        return self.out(y.transpose(1, 2).flatten(2))

    def forward(self, x: Tensor, condition: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        def rotate(x: Tensor) -> Tensor:
            a, b, c, s = x[..., 0::2], x[..., 1::2], cos[:, None], sin[:, None]
            return torch.stack([a * c - b * s, b * c + a * s], -1).flatten(-2).to(x.dtype)

        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = self.modulation(condition).chunk(6, -1)
        q, k, v = self.project(self.norm(x) * (1 + scale) + shift)
        x = x + gate * self.attend(rotate(self.q_norm(q)), rotate(self.k_norm(k)), v)
        a, b = self.up(self.norm(x) * (1 + mlp_scale) + mlp_shift).chunk(2, -1)
        return x + mlp_gate * self.down(F.silu(a) * b)


class FusedBlock(EagerBlock):
    def forward(self, x: Tensor, condition: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        norm, q_norm, k_norm = Norm.of(self.norm), Norm.of(self.q_norm), Norm.of(self.k_norm)

        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = self.modulation(condition).chunk(6, -1)
        q, k, v = self.project(ditfuse.modulate(x, scale, shift, norm=norm))
        q, k = ditfuse.qk_norm_rope(q, k, q_norm=q_norm, k_norm=k_norm, rope=Rope(cos, sin))
        x, y = ditfuse.residual_modulate(
            x, self.attend(q, k, v), gate, mlp_scale, mlp_shift, norm=norm
        )
        return ditfuse.gated_residual(x, self.down(ditfuse.swiglu(self.up(y))), mlp_gate)


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    eager, fused = (kind(512, 128).to(device, torch.bfloat16) for kind in (EagerBlock, FusedBlock))
    fused.load_state_dict(eager.state_dict())
    x, condition = (torch.randn(2, n, 512, device=device, dtype=torch.bfloat16) for n in (64, 1))
    angles = torch.randn(64, 64, device=device)
    with torch.no_grad():
        results = [block(x, condition, angles.cos(), angles.sin()) for block in (eager, fused)]
    print(f"on {device}, identical: {torch.equal(*results)}")


if __name__ == "__main__":
    main()
