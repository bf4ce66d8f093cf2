"""Stand-ins for cuDNN and cuBLAS, each of which differs from the usual one in just one way."""

from typing import NamedTuple

import torch
import torch.nn.functional as F


def rounded(x, dropped, ties_away=False):
    """fp32 without its last bits."""
    bits, half = x.contiguous().view(torch.int32), 1 << dropped - 1
    bits = bits + (half if ties_away else half - 1 + (bits >> dropped & 1))
    return (bits & -2 * half).view(torch.float32)


class Library(NamedTuple):
    backwards: bool = False
    in_halves: bool = False
    contracts: bool = True
    dropped: int = 0
    """The bits that it rounds off its fp32 factors."""
    factors_away: bool = False
    results_away: bool = False
    fuses_bias: bool = False

    def _sum(self, x, weight):
        total, terms = x.new_zeros(*x.shape[:-1], len(weight)), range(x.shape[-1])
        for term in reversed(terms) if self.backwards else terms:
            product = x[..., term, None].double() * weight[:, term].double()
            total = (total + (product if self.contracts else product.float())).float()
        return total

    def linear(self, x, weight, bias=None):
        dtype, factors = x.dtype, [x.float(), weight.float()]
        if self.dropped:
            factors = [rounded(own, self.dropped, self.factors_away) for own in factors]
        pieces = zip(*(own.chunk(1 + self.in_halves, -1) for own in factors))
        y = sum(self._sum(*piece) for piece in pieces)
        if bias is not None and self.fuses_bias:
            y, bias = y + bias, None
        if self.results_away:
            y = rounded(y, {torch.bfloat16: 16, torch.float16: 13}[dtype], ties_away=True)
        return y.to(dtype) if bias is None else y.to(dtype) + bias

    def conv2d(self, x, weight, bias, stride, padding, dilation):
        patches = F.unfold(x.float(), weight.shape[2:], dilation, padding, stride).to(x.dtype)
        return self.linear(patches.mT, weight.flatten(1), bias).mT.unflatten(2, x.shape[2:])


USUAL, TF32, BF16 = Library(), Library(dropped=13), Library(dropped=16)
HALVES = Library(in_halves=True)
DIFFERENCES = {
    "another order": (torch.bfloat16, USUAL, Library(backwards=True)),
    "another order in fp16": (torch.float16, USUAL, Library(backwards=True)),
    "another order in fp32": (torch.float32, USUAL, Library(backwards=True)),
    "another order within each half": (torch.bfloat16, HALVES, HALVES._replace(backwards=True)),
    "a contraction": (torch.float32, USUAL, Library(contracts=False)),
    "ties of TF32": (torch.float32, TF32, TF32._replace(factors_away=True)),
    "ties of bf16 factors": (torch.float32, BF16, BF16._replace(factors_away=True)),
    "ties of bf16 results": (torch.bfloat16, USUAL, Library(results_away=True)),
    "ties of fp16 results": (torch.float16, USUAL, Library(results_away=True)),
    "a bias that is added before rounding": (torch.bfloat16, Library(fuses_bias=True), USUAL),
}
"""The dtype in which each shows, and the two libraries."""
