"""Compiles each template for a GPU that need not be present, and prints facts about the code.

It runs as a script, because a process that has Triton's interpreter on cannot compile.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch

from ditfuse.offloading import checksum
from ditfuse.ops.activation import ActivationBackward, ActivationCall
from ditfuse.ops.channel.call import ChannelCall
from ditfuse.ops.dequantise import DequantiseCall
from ditfuse.ops.head.backward import HeadBackward
from ditfuse.ops.head.call import HeadCall
from ditfuse.ops.layout.copies import CopyCall
from ditfuse.ops.layout.scatter import ScatterCall
from ditfuse.ops.layout.triangle import TriangleCall
from ditfuse.ops.low_rank.backward import LowRankBackward
from ditfuse.ops.low_rank.call import LowRankCall
from ditfuse.ops.quantise import QuantiseCall
from ditfuse.ops.reduction import WIDEST
from ditfuse.ops.row.backward import RowBackward
from ditfuse.ops.row.call import RowCall
from ditfuse.ops.row.quantising import QuantisingCall
from ditfuse.runtime.launch import Launches


def calls():
    def t(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype)

    x, p, q, table = (
        t(2, 16, 3072),
        t(2, 1, 3072),
        t(2, 16, 24, 128),
        t(16, 128, dtype=torch.float32),
    )
    qk_norm = {
        "q_kind": "rms",
        "q_rounding": "output",
        "k_kind": "rms",
        "k_rounding": "before_weight",
    }
    wide, wide_x, half_table = (
        t(2, 1, 4096, dtype=torch.float32),
        t(2, 16, 4096),
        table[:, :64].clone(),
    )
    wan = {"scale_table": wide[0], "shift_table": wide[0], "kind": "layer", "rounding": "fp32"}
    planar, last, c = t(1, 96, 2, 32, 32), (0, 2, 3, 4, 1), t(96)
    maps = planar.contiguous(memory_format=torch.channels_last_3d)
    unit = {"norm": "unit", "norm_axes": (0, 1, 2, 3, 4), "padding": (1, 1, 1, 1, 2, 0)}
    group = {"norm": "group", "groups": 32, "out_axes": last}
    return {
        "channel norm": ChannelCall(
            maps, c, maps, None, c, None, maps, True, activation="silu", tail=2, **unit
        ),
        "channel norm after PyTorch's sum": ChannelCall(
            maps, weight=c, statistic=planar[:, :1].float(), out_axes=last, **unit
        ),
        "group norm": ChannelCall(planar, weight=c, shift=c, activation="silu", **group),
        "Q4_K": DequantiseCall(t(64, 144, dtype=torch.uint8), "Q4_K", torch.bfloat16),
        "low rank": LowRankCall(x, t(2, 16, 48), t(3072, 48), (32, 16), (1.0, 0.5)),
        "low rank from memory": LowRankCall(
            x, t(2, 16, 32), t(3072, 32), (32,), (1.0,), t(1).float(), True
        ),
        "low rank backward": LowRankBackward(t(32, 3072), t(32, 16), t(16, 3072)),
        "wide low rank backward": LowRankBackward(
            t(32, 3072), t(32, 64), t(64, 3072), t(32, 3072).float(), torch.float32
        ),
        "fp8": QuantiseCall(x, False, 0.0, 1.0),
        "SwiGLU to fp8": QuantiseCall(t(16, 9216), True, 0.0, 1.0, t(16, 9216), x[0]),
        "norm to fp8": QuantisingCall(x, x, p, p, p, kind="layer", rounding="output"),
        "index": RowCall(x, x, x[0], x[1], picks=t(2, 16, dtype=torch.int64)),
        "fp32 gate": RowCall(x, x, p.float(), modulated=False),
        "fp32 modulation": RowCall(wide_x, wide_x, wide, wide, wide, **wan),
        "fp32 norms": RowCall(
            wide_x,
            wide_x,
            wide,
            wide,
            wide,
            kind="rms",
            rounding="before_weight",
            update_kind="layer",
            update_rounding="fp32",
        ),
        "fp32 rotation": HeadCall(
            q, q, half_table, half_table, pairing="adjacent", rounding="products", v=q
        ),
        "erf": ActivationCall(x.float(), x.float(), "gelu_erf"),
        "row": RowCall(x, x, p, p, p, kind="layer", rounding="output"),
        "widest row": RowCall(t(16, WIDEST), kind="rms", rounding="output"),
        "head": HeadCall(
            q, q, table, table, t(128), None, t(128), None, "adjacent", None, "products", **qk_norm
        ),
        "swiglu": ActivationCall(x, None, "silu", packed=True),
        "joined swiglu": ActivationCall(x, None, "silu", True, True, t(2, 16, 512)),
        "gelu": ActivationCall(x, None, "gelu_tanh"),
        "row backward": RowBackward(
            x.float(), x, x, p, kind="layer", rounding="fp32", dtype=x.dtype, wide=True
        ),
        "wide row backward": RowBackward(
            *[t(2, 16, 5120)] * 3,
            t(5120).float(),
            kind="layer",
            rounding="fp32",
            wide=True,
            for_scale=True,
        ),
        "mean's row backward": RowBackward(
            x,
            x,
            x,
            p,
            weight=t(3072),
            kind="rms",
            rounding="before_weight",
            for_weight=True,
            for_scale=True,
        ),
        "gate backward": RowBackward(x, None, x, p, for_scale=True),
        "head backward": HeadBackward(
            q, q, table, table, t(128), None, "adjacent", None, "products", "rms", 0.0, "output"
        ),
        "mean's head backward": HeadBackward(
            q,
            q,
            half_table,
            half_table,
            t(128),
            None,
            "adjacent",
            None,
            "complex",
            "rms",
            0.0,
            "before_weight",
            for_weight=True,
        ),
        "all heads backward": HeadBackward(
            *[t(2, 16, 40, 128)] * 2,
            half_table,
            half_table,
            t(5120),
            None,
            "adjacent",
            None,
            "products",
            "rms",
            0.0,
            "output",
        ),
        "swiglu backward": ActivationBackward(x, None, t(2, 16, 1536), "silu", packed=True),
        "geglu backward": ActivationBackward(x, x, x, "gelu_erf"),
        "gelu backward": ActivationBackward(x, None, x, "gelu_tanh"),
        "channel norm by rsqrt": ChannelCall(
            maps, c, weight=c, shift=c, **unit | {"norm": "rsqrt"}
        ),
        "quick gelu": ActivationCall(x, None, "quick_gelu"),
        "gemma's norm": RowCall(
            x, weight=t(x.shape[-1]), kind="rms_by_mean+1.0", rounding="output"
        ),
        "widened channel norm": ChannelCall(maps, c, weight=c.float(), activation="silu", **unit),
        "copy": CopyCall(x, "heads", 24),
        "scatter": ScatterCall(x, x[:, :8], 1, 0, 8, 1),
        "triangle": TriangleCall(x, 0),
    }


def launches(target):
    found = {"checksum": checksum.launch_for(2**20)}
    for label, call in calls().items():
        if "fp8" in label and target in ("sm_80", "gfx942"):  # They have no such format.
            continue
        outs = [
            torch.empty_strided(r.shape, r.strides, dtype=r.dtype)
            if r.strides
            else torch.empty(r.shape, dtype=r.dtype)
            for r in call.check()
        ]
        launch = call.plan(outs).launch
        steps = [step for step, _ in launch.steps] if isinstance(launch, Launches) else [launch]
        found |= {label + "'" * place: step for place, step in enumerate(steps)}
    return found


def contracted(ptx, sass):
    """The fp32 multiply-adds in the machine code beyond those that the PTX asks for."""
    if "div.rn.f32" in ptx:  # A division becomes multiply-adds too, so such a kernel cannot tell.
        return 0
    if not re.search(r"\bmul\.\S*ftz", ptx):  # Then more such are only `exp`'s, made a second time.
        ptx, sass = re.sub(r"\bfma\.\S*ftz", "", ptx), re.sub(r"\bFFMA2?\.FTZ", "", sass)
    asked = sum(
        2 if packed else 1 for packed in re.findall(r"\bfma\.r[nm]\.(?:ftz\.)?f32(x2)?", ptx)
    )
    found = sum(2 if packed else 1 for packed in re.findall(r"\bFFMA(2)?\b", sass))
    return max(found - asked, 0)


def cuda_facts(kernel):
    from triton import knobs

    with tempfile.NamedTemporaryFile(suffix=".cubin") as binary:
        binary.write(kernel.asm["cubin"])
        binary.flush()
        tools = Path(knobs.nvidia.cuobjdump.path).parent  # cuobjdump looks for nvdisasm on PATH.
        usage, sass = (
            subprocess.check_output(
                [tools / "cuobjdump", flag, binary.name], text=True, env={"PATH": str(tools)}
            )
            for flag in ("-res-usage", "-sass")
        )
    ptx = kernel.asm["ptx"]
    # Before sm_90 a lone bf16 product or sum is an fma too, with -0, 1 or -1 as an operand.
    neutral = set(
        re.findall(
            r"mov\.b(?:16|32)\s+(%\w+), (?:0x8000|0x[3B]F80|-2147450880|1065369472|-1082081408)\b",
            ptx,
        )
    )
    fmas = re.findall(r"fma\.rn\.bf16\S*\s+%\w+, (%\w+), (%\w+), (%\w+)", ptx)
    return {
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "to_fp8": sorted(set(re.findall(r"cvt\.(\S*e4m3\S*)", ptx))),
        "vector_loads": bool(re.search(r"ld\.global\S*\.v[248]\.b(32|64)|cp\.async\.cg", ptx)),
        "fused": sum(not neutral & set(operands) for operands in fmas)
        + len(re.findall(r"(mul|add)\.bf16", ptx))
        + contracted(ptx, sass),
    }


def hip_facts(kernel):
    code = kernel.asm["amdgcn"]
    return {
        "spilled": int(re.search(r"\.vgpr_spill_count:\s+(\d+)", code)[1]),
        "vector_loads": bool(re.search(r"(global|buffer)_load_dwordx[24]", code)),
        "fused": len(re.findall(r"v_(?!mfma)\w*fma\w*_bf16", code)),
    }


def main(name):
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.language import target_info

    from ditfuse.runtime import compiler

    target = (
        GPUTarget("hip", name, 64)
        if name.startswith("gfx")
        else GPUTarget("cuda", int(name[3:]), 32)
    )
    target_info.current_target = lambda: target  # Kernels ask for it, and there is no driver.
    target_info.current_target.__triton_builtin__ = True
    inspect = hip_facts if target.backend == "hip" else cuda_facts
    facts, variants = {}, {}
    for label, launch in launches(name).items():
        variants[label] = compiler.variant(launch)
        kernel = compiler.build(*variants[label], target)
        facts[label] = inspect(kernel) | {"threads": launch.warps * target.warp_size}
        compiler.check_whole(kernel.kernel)
        for length in (0, 40, len(kernel.kernel) - 1):
            with pytest.raises(ValueError, match="truncated"):
                compiler.check_whole(kernel.kernel[:length])
    if name == "sm_90":
        real = triton.compile
        triton.compile = lambda source, target, options: real(
            source, target, options | {"enable_fp_fusion": True}
        )
        facts["with fusion on"] = inspect(compiler.build(*variants["row"], target))
    if name == "sm_120" and triton.__version__.startswith("3.6."):
        target_info.current_target = lambda: None  # As if the kernels did nothing about it.
        target_info.current_target.__triton_builtin__ = True
        with tempfile.TemporaryDirectory() as triton.knobs.cache.dir:
            facts["with fusion on"] = inspect(compiler.build(*variants["fp32 gate"], target))
    print(json.dumps(facts))


if __name__ == "__main__":
    main(sys.argv[1])
