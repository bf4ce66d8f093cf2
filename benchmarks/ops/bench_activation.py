import functools

import torch.nn.functional as F

from benchmarks.support.op_case import OpCase, Peer, noise, sglang
from ditfuse.ops.activation import geglu, gelu, swiglu

CASES = [
    OpCase(
        "SwiGLU packed, 4608 × 18432",
        lambda: [noise(1, 4608, 18432)],
        swiglu,
        lambda x: F.silu(x[..., :9216]) * x[..., 9216:],
        sglang("fused_packed_silu_mul_bitexact"),
    ),
    OpCase(
        "SwiGLU split, 4224 × 10240",
        lambda: list(noise(2, 4224, 10240)),
        swiglu,
        lambda gate, up: F.silu(gate) * up,
        {
            "Liger": Peer("liger_kernel.ops.swiglu:swiglu_forward", result=lambda r: r[2]),
            "FlagGems": Peer("flag_gems:silu_and_mul"),
        },
    ),
    OpCase(
        "GEGLU tanh, 4608 × 12288",
        lambda: list(noise(2, 4608, 12288)),
        functools.partial(geglu, approximate="tanh"),
        lambda gate, up: F.gelu(gate, approximate="tanh") * up,
        {
            "Liger": Peer("liger_kernel.ops.geglu:geglu_forward", result=lambda r: r[2]),
            "FlagGems": Peer("flag_gems:gelu_and_mul", lambda gate, up: (gate, up, "tanh")),
        },
    ),
    OpCase(
        "GELU tanh, 4608 × 12288",
        lambda: [noise(4608, 12288)],
        functools.partial(gelu, approximate="tanh"),
        lambda x: F.gelu(x, approximate="tanh"),
    ),
    OpCase(
        "GELU tanh, 32760 × 8960",
        lambda: [noise(32760, 8960)],
        functools.partial(gelu, approximate="tanh"),
        lambda x: F.gelu(x, approximate="tanh"),
    ),
    OpCase(
        "GELU erf, 4608 × 12288",
        lambda: [noise(4608, 12288)],
        gelu,
        lambda x: F.gelu(x),
        {"FlagGems": Peer("flag_gems:gelu")},
    ),
]
