"""`ditfuse doctor`: versions, the path of each op family, the self-checks, and the recipes."""

import functools
import importlib
import math
import platform
from collections.abc import Callable

import torch
from torch import Tensor

from ditfuse.cli import libraries
from ditfuse.ops.activation import gelu, swiglu
from ditfuse.ops.block_formats import FORMATS, GGUF_FORMATS
from ditfuse.ops.channel.call import CHANNEL, ChannelCall
from ditfuse.ops.channel.group_norm import group_norm
from ditfuse.ops.dequantise import DEQUANTISE
from ditfuse.ops.head.qk_norm_rope import apply_rope
from ditfuse.ops.layout import tokens_to_heads, tril
from ditfuse.ops.low_rank.call import LOW_RANK, LowRankCall
from ditfuse.ops.norm import Norm
from ditfuse.ops.quantise import QUANTISE, QuantiseCall
from ditfuse.ops.reduction import plan_norm
from ditfuse.ops.rope import Rope
from ditfuse.ops.row.modulate import modulate, residual_modulate
from ditfuse.patching.steps import DISABLED
from ditfuse.runtime import choice, selfcheck
from ditfuse.runtime.evidence import same_bits, sample
from ditfuse.runtime.step import counting, current_step
from ditfuse.runtime.tally import summary

_REDUCERS = {
    "layer_norm": Norm("layer"),
    "rms_norm": Norm("rms"),
    "pow(2).mean": Norm("rms", rounding="before_weight"),
}
_WIDTHS = (128, 3072)


def _rotations(x: Tensor) -> list[Tensor]:
    cos, sin = x[:, :128].float().chunk(2, 1)
    ropes = (Rope(cos, sin, rounding=rounding) for rounding in ("products", "addcmul", "complex"))
    return [apply_rope(x.view(len(x), -1, 128), rope) for rope in ropes]


def _feature_maps(x: Tensor) -> list[Tensor]:
    x = x.view(1, 32, 48, -1)
    unit_length = ChannelCall(x, weight=x[0, :, 0, 0], norm="unit", eps=1e-12)
    return [group_norm(x, 8, activation="silu"), *CHANNEL(unit_length, (None,))]


def _adapter(x: Tensor) -> list[Tensor]:
    down, up = x[:, :32].contiguous(), x.t().contiguous()
    return LOW_RANK(LowRankCall(x, down, up, (32,), (0.5,)), (None,))


def _stored_weights(x: Tensor, *formats: str) -> list[Tensor]:
    blocks = {name: x.view(torch.uint8)[:, : 8 * FORMATS[name].size] for name in formats}
    calls = [(data.contiguous(), name, x.dtype) for name, data in blocks.items()]
    return [DEQUANTISE(call, (None,))[0] for call in calls]


def _dynamic_fp8(x: Tensor) -> list[Tensor]:
    calls = [QuantiseCall(x, per_row, 0.0, math.inf) for per_row in (True, False)]
    return [y for call in calls for y in QUANTISE(call, (None, None))]


def _backward_passes(x: Tensor) -> list[Tensor]:
    leaf, (cos, sin) = x.detach().requires_grad_(), x[:, :128].float().chunk(2, 1)
    with torch.enable_grad():
        results = [modulate(leaf, x[0], norm=norm) for norm in _REDUCERS.values()]
        results += [apply_rope(leaf.view(len(x), -1, 128), Rope(cos, sin), norm=Norm("rms"))]
        results += [swiglu(leaf)]
    return [torch.autograd.grad(y, leaf, y.detach())[0] for y in results]


_FAMILIES: dict[str, Callable[[Tensor], list[Tensor]]] = {
    "norms": lambda x: [modulate(x, None, norm=norm) for norm in _REDUCERS.values()],
    "modulation": lambda x: [*residual_modulate(x, x, x[0], x[1], x[2], norm=Norm("layer"))],
    "rotary": _rotations,
    "activations": lambda x: [swiglu(x), gelu(x), gelu(x, approximate="tanh")],
    "gradients": _backward_passes,
    "maps": _feature_maps,
    "layout": lambda x: [tokens_to_heads(x, 24), tril(x)],
    "LoRA": _adapter,
    "GGUF": lambda x: _stored_weights(x, *GGUF_FORMATS),
    "fp8 storage": lambda x: _stored_weights(x, "e4m3fn", "e5m2"),
    "dynamic FP8": _dynamic_fp8,
}


def _version(package: str) -> str:
    try:
        with libraries.quietly():
            return str(importlib.import_module(package).__version__)
    except Exception as error:  # This command exists to show such errors.
        return "not installed" if type(error) is ModuleNotFoundError else summary(error)


def _describe(device: torch.device) -> str:
    if device.type != "cuda":
        return device.type
    toolkit = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    capability = ".".join(map(str, torch.cuda.get_device_capability(device)))
    return f"{torch.cuda.get_device_name(device)}, compute capability {capability}, {toolkit}"


def _examine(compute: Callable[[], list[Tensor]], require_kernels: bool) -> tuple[bool, str]:
    """Whether a family is healthy, and a line on how it ran."""
    try:
        with counting() as tally:
            results = compute()
        with choice.backend("torch"):
            right = all(map(same_bits, results, compute()))
    except Exception as error:  # This command exists to show such errors.
        return False, f"FAILED with {type(error).__name__}: {error}"
    reasons = "; ".join(dict.fromkeys(reason.partition(": ")[2] for reason in tally.reasons))
    if not tally.fused:
        return right and not require_kernels, f"PyTorch, because {reasons}"
    path = f"Triton in part, because {reasons}" if reasons else "Triton"
    return right, f"{path}; {'same bits as PyTorch' if right else 'WRONG RESULT'}"


def _reducer_line(norm: Norm, x: Tensor) -> str:
    verdicts = []
    for width in _WIDTHS:
        failure = selfcheck.first_doubt(plan_norm(norm, x, width, x.device).doubts, x.device)
        verdicts.append(f"{'differs' if failure else 'matches'} at width {width}")
    return ", ".join(verdicts)


def run(require_kernels: bool) -> int:
    """Prints the findings. The exit status is 1 if a result is wrong or an op fails.

    With `require_kernels`, it also is if a family of ops runs no kernel, or ditfuse is disabled.
    """
    accelerator = (
        torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    )
    x = sample(32, _WIDTHS[-1], torch.bfloat16, accelerator or torch.device("cpu"))
    mode = current_step().backend
    print(f"{'python':14}{platform.python_version()} on {platform.platform()}")
    for package in ("ditfuse", "torch", "triton", *libraries.LIBRARIES):
        print(f"{package:14}{_version(package)}")
    print(f"{'device':14}{_describe(x.device)}\n{'backend':14}{mode}")
    print(f"{DISABLED}, so nothing is patched or compiled\n" * choice.is_disabled() + "\nOps")

    healthy = not (require_kernels and choice.is_disabled())
    for family, compute in _FAMILIES.items():
        right, line = _examine(functools.partial(compute, x), require_kernels)
        healthy &= right
        print(f"  {family:12}{line}")

    print("\nReducers, against this PyTorch's fp32 statistics")
    obstacle = choice.obstacle(x.device, mode)
    for name, norm in _REDUCERS.items():
        try:
            line = f"not checked, because {obstacle}" if obstacle else _reducer_line(norm, x)
        except Exception as error:
            healthy, line = False, f"FAILED with {type(error).__name__}: {error}"
        print(f"  {name:12}{line}")

    print("\nRecipes")
    for library, line in libraries.findings():
        print(f"  {library:14}{line}")
    return 0 if healthy else 1
