"""Training has stock's gradients. Part of the contract."""

import copy
import dataclasses

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from ditfuse.patching.patcher import patch
from ditfuse.patching.reporting import report
from ditfuse.runtime.choice import backend
from tests.models.rig import Rig
from tests.models.training import (
    assert_same_step,
    assert_same_weights,
    forward,
    training,
    with_lora,
)
from tests.support.bits import assert_same_bits

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def checkpointed(model):
    model.train()
    if model._supports_gradient_checkpointing:
        model.enable_gradient_checkpointing()


class TrainingContract:
    unfused_in_training = ()
    """The classes and ops that PyTorch computes there."""
    autocasts_other_weights = True
    """Whether stock runs under an autocast to another dtype than its weights have."""
    feeds_linears_from_glue = True
    """Whether some linear gets a modulation's or an activation's very result, under autocast."""

    def skip_unless_stock_can(self, weights, autocast):
        if autocast not in (None, weights) and not self.autocasts_other_weights:
            pytest.skip("stock cannot")

    @pytest.mark.essential
    def test_a_lora_step_under_autocast(self, rig, backward_launches):
        rig.enable(with_lora, "after")
        with training():
            outputs = assert_same_step(rig, BF16)
            with torch.no_grad():
                assert_same_bits(forward(rig.twin, rig.inputs, BF16), outputs)
        assert {"row_backward", "head_backward", "activation_backward"} & backward_launches.keys()
        unfused = {reason.partition(":")[0] for reason in report(rig.twin).reasons}
        assert unfused <= {*self.unfused_in_training}, report(rig.twin).reasons

    @pytest.mark.essential
    @pytest.mark.long
    def test_a_checkpointed_lora_step_sums_gradients_in_a_kernel(self, rig, backward_launches):
        rig.enable(with_lora, "after")
        rig.enable(checkpointed, "after")
        with training():
            assert_same_step(rig, BF16)
        is_due = self.feeds_linears_from_glue and rig.twin.is_gradient_checkpointing
        assert bool(backward_launches["low_rank_backward"]) == is_due

    @pytest.mark.essential
    @pytest.mark.long
    @pytest.mark.parametrize(
        ("weights", "autocast", "trained", "batch"),
        [(BF16, None, True, 1), (FP32, BF16, True, 3), (FP16, None, False, 2)],
        ids=["all in bf16", "all in fp32 under the autocast of 2.11", "frozen in fp16"],
    )
    def test_a_checkpointed_step(
        self, device, weights, autocast, trained, batch, backward_launches
    ):
        self.skip_unless_stock_can(weights, autocast)
        rig = Rig(self.sample.small(), device, weights, batch)
        rig.enable(lambda model: checkpointed(model.requires_grad_(trained)), "before")
        with training(widens_rms=False):
            assert_same_step(rig, autocast)
        assert backward_launches

    @pytest.mark.essential
    @pytest.mark.long
    def test_each_variant_with_the_transposed_gradients_of_plain_attention(self, device):
        for variant in self.variants:
            sample = self.sample.small().shallow(2).with_config(**variant)
            # With so many tokens, the order of a CPU's sums too depends on that of the axes.
            sample = dataclasses.replace(sample, text=variant.get("max_text_seq_length", 136))
            if variant.get("zero_cond_t"):
                sample = dataclasses.replace(sample, grid=(2, *sample.grid[1:]))
            rig = Rig(sample, device, FP32)
            rig.enable(lambda model: model.train().requires_grad_(), "after")
            route = backend("auto" if device == "cuda" else "torch")
            with training(), route, sdpa_kernel(SDPBackend.MATH):
                assert_same_step(rig)

    @pytest.mark.slow
    @pytest.mark.long
    @pytest.mark.parametrize("lora", [True, False], ids=["LoRA", "all weights"])
    def test_twenty_steps_of_an_optimiser(self, device, lora, backward_launches):
        weights = FP32 if self.autocasts_other_weights and not lora else BF16
        rig = Rig(self.sample.small(), device, weights)
        rig.enable(with_lora if lora else torch.nn.Module.requires_grad_, "after")
        rig.enable(checkpointed, "after")
        with training():
            assert_same_weights(rig, 20, BF16)
        assert backward_launches

    @pytest.mark.gpu
    @pytest.mark.parametrize("lora", [True, False], ids=["LoRA", "all weights"])
    def test_a_step_at_the_published_width(self, lora, backward_launches):
        rig = Rig(self.sample.shallow(1), "cuda", batch=1)
        (with_lora if lora else torch.nn.Module.requires_grad_)(rig.stock)
        checkpointed(rig.stock)
        rig.twin = patch(copy.deepcopy(rig.stock))
        with training():
            assert_same_step(rig, BF16)
        assert backward_launches
        assert not any("differs" in reason for reason in report(rig.twin).reasons)
