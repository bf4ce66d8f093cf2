import functools

import torch.nn.functional as F

from benchmarks.support.op_case import OpCase, noise
from ditfuse.ops.channel.group_norm import group_norm

CASES = [
    OpCase(
        f"GroupNorm + SiLU, {channels} × {side}²",
        functools.partial(lambda c, n: [noise(1, c, n, n), noise(c), noise(c)], channels, side),
        lambda x, weight, bias: group_norm(x, 32, weight, bias, activation="silu"),
        lambda x, weight, bias: F.silu(F.group_norm(x, 32, weight, bias)),
        kind="map op",
    )
    for channels, side in ((128, 1024), (512, 128))
]
