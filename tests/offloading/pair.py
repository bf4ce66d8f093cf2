"""A resident stock model beside ours, which is offloaded in some way."""

import copy

import torch

from tests.models.rig import tensors_of
from tests.support.bits import assert_same_bits


class Pair:
    stock = ours = None

    def both(self, change):
        for model in (self.stock, self.ours):
            torch.manual_seed(0)
            change(model)

    def assert_same_output(self, inputs):
        """Gives stock's first result."""
        due, got = (tensors_of(m(**copy.deepcopy(inputs))) for m in (self.stock, self.ours))
        assert all(own.isfinite().all() for own in due)
        assert_same_bits(got, due)
        return due[0]
