from typing import Any

import torch
import torch.nn.functional as F

from benchmarks.support import timing
from benchmarks.support.op_case import OpCase, noise
from ditfuse.ops.channel.group_norm import group_norm


class PassesCase(OpCase):
    """An op of several kernels, which are also timed one by one."""

    def profiles(self) -> dict[str, dict[str, Any]]:
        torch.compiler.reset()
        sets = self.rotating_inputs()
        return {
            name: {"kernels_us": timing.kernel_times([bind(*inputs) for inputs in sets])}
            for name, bind in self.contenders().items()
            if name != "eager"
        }


def _case(channels: int, side: int, groups: int = 32) -> OpCase:
    return PassesCase(
        f"GroupNorm + SiLU, {channels} × {side}²" + f", {groups} groups" * (groups != 32),
        lambda: [noise(1, channels, side, side), noise(channels), noise(channels)],
        lambda x, weight, bias: group_norm(x, groups, weight, bias, activation="silu"),
        lambda x, weight, bias: F.silu(F.group_norm(x, groups, weight, bias)),
        kind="map op",
    )


# The last moves as many bytes as the second, in chains an eighth as long. That isolates their cost.
CASES = [_case(128, 1024), _case(512, 128), _case(512, 128, groups=256)]
