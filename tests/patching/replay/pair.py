import dataclasses

import torch

from ditfuse.patching.patcher import patch
from ditfuse.patching.reporting import report
from ditfuse.samples.denoisers import SAMPLES
from tests.models.rig import Rig, tensors_of
from tests.support.bits import assert_same_bits


class Pair(Rig):
    """Each step has new latents, so that a replay of old ones would show."""

    def __init__(self, device, name="flux2", blocks=1):
        super().__init__(
            SAMPLES[name].small().shallow(blocks) if blocks > 1 else SAMPLES[name].small(), device
        )
        patch(self.twin, graphs=True)
        self.stock(**self.inputs)  # PyTorch's first attention changes its order of backends.

    def steps(self, count, **changes):
        """How many of that many steps were replayed."""
        before, key = report(self.twin).replayed, self.sample.latent_key
        for _ in range(count):
            inputs = self.inputs | changes
            inputs[key] = torch.randn_like(inputs[key])
            assert_same_bits(*(tensors_of(model(**inputs)) for model in (self.twin, self.stock)))
        print(report(self.twin).unreplayed)
        return report(self.twin).replayed - before

    @property
    def replayed_blocks(self):
        return report(self.twin).replayed_blocks

    def change(self, edit):
        for model in (self.stock, self.twin):
            torch.manual_seed(1)
            edit(model)

    def sized(self, height):
        sample = dataclasses.replace(self.sample, grid=(1, height, 2))
        return sample.inputs(self.stock, self.dtype, self.device)

    def reason(self):
        return " ".join(report(self.twin).unreplayed)
