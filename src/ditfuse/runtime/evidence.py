"""The data on which experiments compare, how much of it a verdict needs, and the comparison.

Ordinary random numbers hide most differences: a 16-bit result rounds away another order of
addition or a contraction, and few of them lie on a tie.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

ENOUGH = 4096
"""The results that a verdict needs."""
MOST_ROUNDS = 64
TOO_SMALL = "the call has too few elements to be checked"

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_TINY = 2**-12


def bits(x: Tensor) -> Tensor:
    x = x.detach().resolve_conj().resolve_neg()
    x = torch.view_as_real(x) if x.is_complex() else x
    return x.view(_INTEGERS[x.element_size()])


def same_bits(a: Tensor, b: Tensor) -> bool:
    """Equal in shape, dtype and every bit, except that any NaN matches any NaN."""
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    b = b.to(a.device)
    if torch.equal(bits(a), bits(b)):
        return True
    if a.is_complex():
        a, b = (torch.view_as_real(x.resolve_conj()) for x in (a, b))
    if not a.is_floating_point():
        return False
    nans = [x.float().isnan() if x.element_size() == 1 else x.isnan() for x in (a, b)]
    return bool(((bits(a) == bits(b)) | (nans[0] & nans[1])).all())


def rounds(results: int, most: int = MOST_ROUNDS) -> int:
    """How often a call with that many results is tried on new data. 0 if it is too small."""
    count = -(-ENOUGH // max(results, 1))
    return count if count <= most else 0


def sample(rows: int, width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Rows of varied scale and offset, which are the same on every device."""
    noise = Noise(torch.device("cpu"))((rows, width + 2))
    return (noise[:, 2:] * noise[:, :1].exp() + noise[:, 1:2]).to(dtype).to(device)


class Noise:
    """Seeded fp32 noise, which leaves the global random state alone.

    Its data takes few kinds of operator, because a GPU loads code for each at its first use.
    """

    def __init__(self, device: torch.device, seed: int = 0) -> None:
        self.device, self.generator = device, torch.Generator(device).manual_seed(seed)

    def __call__(self, shape: Sequence[int]) -> Tensor:
        return torch.randn(shape, generator=self.generator, device=self.device, dtype=torch.float32)

    def spread(self, shape: Sequence[int]) -> Tensor:
        """Values of many magnitudes, so that even a short sum is inexact in fp32."""
        x = self(shape)
        return x * x * x

    def on_ties(self, x: Tensor) -> Tensor:
        """Moves a third of fp32 values to a tie of TF32 and fp16, and a third to one of bf16."""
        own, choice = x.view(torch.int32), self(x.shape)
        tied = torch.where(choice > 0, own & -0x2000 | 0x1000, own & -0x10000 | 0x8000)
        return torch.where(choice * choice > 0.185, tied, own).view(torch.float32)

    def operand(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        x = self.spread(shape)
        return self.on_ties(x) if dtype == torch.float32 else x.to(dtype)

    def factors(
        self, shape: Sequence[int], weight_shape: Sequence[int], dtype: torch.dtype, turn: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The input, weight and bias of a product or convolution that sums over their axis 1.

        A third of the weight's rows are ordinary. A third make sums that nearly cancel, whose
        rounding errors then show in 16 bits. A third make results that lie on ties. The rows take
        those parts in turn.
        """
        x, weight, bias = (self.operand(s, dtype) for s in (shape, weight_shape, weight_shape[:1]))
        source, sign = _pairs(shape[1], turn, self.device)
        cancelling, tied = weight[turn % 3 :: 3], weight[(turn + 1) % 3 :: 3]
        large = cancelling * (self(cancelling.shape) > -1).to(dtype)
        _middle_terms(large).index_fill_(1, source[:1], 0)
        large = large.index_select(1, source) * sign.view(-1, *[1] * (len(shape) - 2)).to(dtype)
        # Without the tiny terms, any order that treats both of a pair alike would give zero.
        cancelling.copy_(torch.where(large == 0, cancelling * _TINY, large))
        bias[turn % 3 :: 3] *= _TINY
        _middle_terms(tied.zero_())[:, turn % shape[1]] = 1.5
        return x.index_select(1, source), weight, bias


def _middle_terms(weight: Tensor) -> Tensor:
    """Those that meet no padding."""
    for size in weight.shape[2:]:
        weight = weight.select(2, size // 2)
    return weight


def _pairs(terms: int, seed: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Pairs the terms at random: the first of each one's pair, and its sign. An odd one has 0."""
    order = torch.randperm(terms, generator=torch.Generator().manual_seed(seed), device="cpu")
    first, second = order[: terms // 2], order[terms // 2 : terms // 2 * 2]
    source, sign = torch.arange(terms, device="cpu"), torch.zeros_like(order)
    source[second], sign[first], sign[second] = first, 1, -1
    return source.to(device), sign.float().to(device)


def rounds_of_factors(results: int, weight_shape: Sequence[int]) -> int:
    """As `rounds`, but so that a weight of few rows takes each part too."""
    count = rounds(results)
    return count and max(count, 3 if weight_shape[0] < 3 else 1)


def agree(found: Sequence[object], expected: Sequence[object]) -> bool:
    """Whether two runs have done the same. Strides count too: they decide later bits."""

    def strides(x: Tensor) -> list[int]:
        return [stride for size, stride in zip(x.shape, x.stride()) if size > 1]

    def same(a: object, b: object) -> bool:
        if isinstance(a, Tensor) and isinstance(b, Tensor):
            return strides(a) == strides(b) and same_bits(a, b)
        return repr(a) == repr(b)

    return len(found) == len(expected) and all(map(same, found, expected))
