import torch.nn.functional as F

from benchmarks.support.op_case import OpCase, Peer, noise, sglang
from ditfuse.ops.row.plain_norms import layer_norm, rms_norm


def rms(rows: int, width: int, others: dict[str, Peer]) -> OpCase:
    liger = Peer(
        "liger_kernel.ops.rms_norm:rms_norm_forward",
        lambda x, w: (x, w, 1e-6, 0.0, "gemma", None),
        lambda result: result[0],
    )
    return OpCase(
        f"RMSNorm, {rows} × {width}",
        lambda: [noise(rows, width), noise(width)],
        rms_norm,
        lambda x, w: F.rms_norm(x, [width], w, 1e-6),
        others
        | {
            "Liger": liger,
            "FlagGems": Peer("flag_gems:rms_norm", lambda x, w: (x, [width], w, 1e-6)),
        },
    )


CASES = [
    rms(110592, 128, sglang("triton_one_pass_rms_norm")),
    rms(32760, 1536, {}),
    OpCase(
        "LayerNorm, 32760 × 5120",
        lambda: [noise(32760, 5120), noise(5120), noise(5120)],
        layer_norm,
        lambda x, w, b: F.layer_norm(x, [5120], w, b),
        {
            "Liger": Peer(
                "liger_kernel.ops.layer_norm:layer_norm_forward",
                lambda x, w, b: (x, w, b, 1e-5),
                lambda result: result[0],
            ),
            "FlagGems": Peer(
                "flag_gems:layer_norm", lambda x, w, b: (x, [5120], w, b), lambda result: result[0]
            ),
        },
    ),
]
