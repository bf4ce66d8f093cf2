"""Runs every op at ragged sizes, for `make sanitize` to watch the kernels' memory accesses."""

import torch

from ditfuse.offloading import checksum
from ditfuse.ops.block_formats import FORMATS
from ditfuse.ops.channel.call import CHANNEL, CHANNEL_WITH_SUM, ChannelCall
from ditfuse.ops.channel.group_norm import group_norm
from ditfuse.ops.dequantise import DEQUANTISE
from ditfuse.ops.head.call import head_fields
from ditfuse.ops.head.joint import JOINT_NORM_ROPE, joint_fields
from ditfuse.ops.head.qk_norm_rope import apply_rope, qk_norm_rope
from ditfuse.ops.low_rank.backward import LOW_RANK_BACKWARD, LowRankBackward
from ditfuse.ops.low_rank.call import LOW_RANK, LowRankCall
from ditfuse.ops.norm import Norm
from ditfuse.ops.quantise import QUANTISE, QuantiseCall
from ditfuse.ops.row.modulate import modulate
from ditfuse.runtime.choice import backend
from tests.support.every_op import EVERY_OP, first, heads, rope

_DIFFERENTIABLE = (
    *("layer_norm", "rms_norm", "modulate", "gated_residual", "residual_modulate"),
    *("swiglu", "gelu", "silu"),
)


def _public_ops(noise, shape):
    x, weight = noise(*shape), noise(shape[-1])
    for op in EVERY_OP.values():
        op(x, weight)
    modulate(x, x[0].clone(), index=torch.full(shape[:2], shape[1] - 1, device=x.device))
    tables = rope(x)  # No kernel gives their gradients.
    differentiable = [EVERY_OP[name] for name in _DIFFERENTIABLE] + [
        lambda x, w: apply_rope(heads(x), tables),
        lambda x, w: qk_norm_rope(heads(x), heads(x), q_norm=Norm("rms", weight=w), rope=tables),
    ]
    for op in differentiable:
        y = first(op(x.clone().requires_grad_(), weight))
        y.backward(y.detach())


def _ops_of_recipes(noise):
    maps, channels = noise(2, 3, 7, 9, 20).movedim(-1, 1), noise(20)
    stages = {
        "norm": "unit",
        "norm_axes": (0, 1, 2, 3, 4),
        "padding": (1, 1, 1, 1, 2, 0),
        "out_axes": (0, 2, 3, 4, 1),
    }
    call = ChannelCall(
        maps, channels, maps, None, channels, None, maps[:, :, :2].clone(), True, **stages
    )
    CHANNEL_WITH_SUM(call._replace(tail=2), (None, None, None))
    maps = maps.contiguous()
    CHANNEL(
        ChannelCall(maps, doubles_space=True, padding=(1, 1, 1, 1), space_mode="reflect"), (None,)
    )
    group_norm(noise(1, 6, 173, 181), 2)
    for name, form in FORMATS.items():
        data = torch.zeros(3, 5 * form.size, dtype=torch.uint8, device=maps.device)
        DEQUANTISE((data, name, torch.bfloat16), (None,))
    for per_row in (True, False):
        QUANTISE(QuantiseCall(noise(3, 7, 1100), per_row, 0.0, 1e30), (None, None))
    adapters = LowRankCall(noise(549, 72), noise(549, 44), noise(72, 44), (4, 40), (1.0, 0.5))
    for factors in (None, noise(2).float()):
        LOW_RANK(adapters._replace(factors=factors), (None,))
    LOW_RANK(adapters._replace(ranks=(44,), scalings=(0.5,)), (None,))
    terms = noise(549, 72), noise(549, 44), noise(44, 72), noise(549, 72).float(), torch.float32
    LOW_RANK_BACKWARD(LowRankBackward(*terms), (None,))
    streams = (head_fields(*noise(3, 2, tokens, 3, 64), Norm("rms")) for tokens in (5, 7))
    JOINT_NORM_ROPE(joint_fields(*streams), (None, None, None))
    checksum.by_kernel(torch.zeros(checksum.ROW + 64, dtype=torch.int64, device=maps.device))


def run_every_kernel(device):
    def noise(*shape):
        return torch.randn(shape, device=device).bfloat16()

    with backend("triton"):
        for shape in ((3, 37, 72), (2, 5, 3840)):
            _public_ops(noise, shape)
        _ops_of_recipes(noise)


if __name__ == "__main__":
    run_every_kernel("cuda")
    torch.cuda.synchronize()
