"""A model of one's own, which no recipe knows."""

import copy

import torch
from torch import nn

from ditfuse.patching.patcher import offload
from tests.offloading.pair import Pair
from tests.support.bits import assert_same_bits


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.up = nn.LayerNorm(width), nn.Linear(width, 2 * width)
        self.down = nn.Linear(2 * width, width)
        self.register_buffer("gain", torch.rand(width))

    def forward(self, x):
        return x + self.gain * self.down(self.up(self.norm(x)).relu())


class Toy(nn.Module):
    def __init__(self, blocks=8, width=96):
        super().__init__()
        self.first, self.last = nn.Linear(width, width), nn.Linear(width, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(blocks))

    def forward(self, x, order=None):
        x = self.first(x)
        for place in range(len(self.blocks)) if order is None else order:
            x = self.blocks[place](x)
        return self.last(x)


class Twins(Pair):
    """A resident model and an offloaded one. `both` does the same to each."""

    def __init__(self, device, prepare=lambda model: None):
        model = Toy().requires_grad_(False)
        self.stock, self.ours = copy.deepcopy(model).to(device), model
        self.device, self.x = device, torch.randn(5, 96, device=device)
        self.both(prepare)
        offload(self.ours, memory="4GiB")

    def assert_same(self, calls=2, **options):
        for _ in range(calls):
            x = self.x.to(self.stock.first.weight.dtype)
            due = self.stock(x, **options)
            assert due.isfinite().all()
            assert_same_bits(self.ours(x, **options), due)
        self.assert_same_weights(self.ours)

    def assert_same_weights(self, model):
        got, due = (m if isinstance(m, dict) else m.state_dict() for m in (model, self.stock))
        assert got.keys() == due.keys()
        assert_same_bits([got[key].cpu() for key in due], [own.cpu() for own in due.values()])
