"""The ways of computing in which PyTorch's releases differ, and which one this PyTorch has.

Each known order is listed with what it gives for one fixed input. PyTorch is asked for its result
on that input, so no version number decides bits. An order that is not listed fails the self-check.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from ditfuse.runtime import settings
from ditfuse.runtime.evidence import same_bits, sample
from ditfuse.runtime.experiment import Postponed, experiment

Order = TypeVar("Order")


@dataclass(frozen=True)
class Erf:
    """The polynomials of CUDA's `erff`. The far one serves from the threshold on."""

    near: tuple[float, ...]
    far: tuple[float, ...]
    threshold: float


@dataclass(frozen=True)
class GroupOrder:
    """How `group_norm` computes."""

    rounds_statistics: bool
    """The mean and the reciprocal deviation are rounded to the input's dtype before their use."""
    vectors: bool
    """A thread takes 16 bytes at a time, rather than one element."""
    channels_last: bool
    """Channels-last input is read as it lies, rather than made contiguous."""


MERGES = {
    "weighted": 0x3F121249,  # Up to PyTorch 2.15: the merged mean is a weighted sum of the two.
    "shifted": 0x3F121248,  # From PyTorch 2.16: one mean moves towards the other.
}
"""How `layer_norm` merges two means, and the bits of `_layer_norm_mean`."""

# fmt: off
ERFS = {
    Erf(  # Before CUDA 13.2.
        (8.4834945e-05, -0.00082130916, 0.005213489, -0.026868774, 0.11284005, -0.37612665,
         0.12837915),
        (0.000112198715, -0.0013275252, 0.008396535, -0.040246584, 0.15950431, 0.9129177,
         0.62906003),
        1.00296,
    ): 0xBDCD765E,
    Erf(  # From CUDA 13.2.
        (6.74986e-05, -0.00076476467, 0.005143017, -0.026827244, 0.112828694, -0.37612557,
         0.12837917),
        (6.784818e-05, -0.0009299388, 0.006954225, -0.037528004, 0.15668742, 0.9144432,
         0.6287219),
        1.0037584,
    ): 0xBDCD765D,
}
"""CUDA's `erff`, and the bits of `_gelu`."""
# fmt: on

GROUP_ORDERS = {
    GroupOrder(True, False, False): (0x3F225248, 0, False),  # Up to PyTorch 2.12.
    GroupOrder(False, False, False): (0x3F225248, -1, False),  # PyTorch 2.13 and 2.14.
    GroupOrder(False, True, True): (0x3F225249, -1, True),  # From PyTorch 2.15.
}
"""How `group_norm` computes, and what `_group_norm` gives."""


def _row(values: list[float], device: torch.device) -> Tensor:
    return torch.tensor([values], dtype=torch.float32, device=device)


def _layer_norm_mean(device: torch.device) -> Tensor:
    row = _row([column**2 % 101 / 7 - 6.5 for column in range(512)], device)
    return torch.native_layer_norm(row, [512], None, None, 1e-6)[1]


def _gelu(device: torch.device) -> Tensor:
    return F.gelu(_row([-0.25], device))


def _group_norm(device: torch.device) -> tuple[int, int, bool]:
    """A mean's bits, a result whose mean has no bf16, and whether channels stay innermost."""
    row = _row([column**2 % 101 / 7 - 6.5 for column in range(2048)], device)
    mean = torch.native_group_norm(row[None], None, None, 1, 1, 2048, 1, 1e-6)[1]
    pair = _row([256, 258] * 4, device).bfloat16().view(1, 2, 2, 2)
    y = F.group_norm(pair.contiguous(memory_format=torch.channels_last), 1)
    return _bits(mean), round(y[0, 0, 0, 0].item()), not y.is_contiguous()


def _bits(result: Tensor) -> int:
    return int(result.view(torch.int32).item()) % 2**32


def _matching(table: dict[Order, Any], found: object) -> Order:
    return next((order for order, known in table.items() if known == found), next(iter(table)))


@experiment(settings.operators)
def _asked(device: torch.device, ask: Callable[..., Any], *arguments: Any) -> Any:
    return ask(device, *arguments)


def _order(device: torch.device, ask: Callable[..., Order], *arguments: object) -> Order:
    return _asked(device, ask, *arguments) if device.type == "cuda" else ASSUMED[ask]


def ask_merge(device: torch.device) -> str:
    return _matching(MERGES, _bits(_layer_norm_mean(device)))


def ask_erf(device: torch.device) -> Erf:
    return _matching(ERFS, _bits(_gelu(device)))


def ask_group_order(device: torch.device) -> GroupOrder:
    return _matching(GROUP_ORDERS, _group_norm(device))


def _ask_idle_warps(device: torch.device, width: int) -> bool:
    """That shows only on a huge mean, whose square overflows in the merge with an idle warp's."""
    return bool(F.layer_norm(_row([1e30] * width, device), [width]).cpu().isnan().all())


def _ask_mixed_rms(device: torch.device) -> bool:
    x = sample(64, 1024, torch.float32, device)
    weight = x[0].bfloat16()
    by_mean = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * weight
    return same_bits(F.rms_norm(x, [1024], weight, 1e-6), by_mean)


ASSUMED: dict[object, Any] = {
    ask_merge: next(iter(MERGES)),
    ask_erf: next(iter(ERFS)),
    ask_group_order: [*GROUP_ORDERS][-1],  # It keeps channels innermost, as other devices do.
    _ask_idle_warps: True,
    _ask_mixed_rms: True,
}
"""The answers for a device that is no GPU."""


def group_order(device: torch.device) -> GroupOrder:
    """A result's layout cannot wait for the answer. Its kernel waits for the self-check anyway."""
    try:
        return _order(device, ask_group_order)
    except Postponed:
        return ASSUMED[ask_group_order]


def merge(device: torch.device) -> str:
    return _order(device, ask_merge)


def erf(device: torch.device) -> Erf:
    return _order(device, ask_erf)


def has_idle_warps(device: torch.device, width: int) -> bool:
    """Whether `layer_norm` starts more warps than a row of 128 or 256 needs."""
    return _order(device, _ask_idle_warps, width)


def mixed_rms_is_by_mean(device: torch.device) -> bool:
    """Whether `rms_norm` of fp32 input with a 16-bit weight is known to add as `mean` does."""
    try:
        return _order(device, _ask_mixed_rms)
    except Postponed:
        return False
