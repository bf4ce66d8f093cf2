"""Sets a seeded denoiser up for LoRA training, as the trainers of diffusers do."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves

from ditfuse.samples.calls import Config
from ditfuse.samples.linears import block_linears

_LIKE_FLUX = ("FluxTransformer", "Chroma", "LongCatImage", "OvisImage", "BriaFibo")
"""Their two kinds of block differ, for attention's backward pass, only in the gradient's strides.

PyTorch 2.11 runs both by cuDNN's plan for the first, so a stock model reads past the gradient.
"""
_NOT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def with_trainable_lora(model: Any, dtype: torch.dtype = torch.float32, **options: Any) -> None:
    """On each linear of its blocks. Unlike a new one's, its up-projections are not zero."""
    from peft import LoraConfig, inject_adapter_in_model

    options = {"r": 16, "lora_alpha": 16, "target_modules": block_linears(model)} | options
    inject_adapter_in_model(LoraConfig(init_lora_weights=False, **options), model)
    for name, parameter in model.train().named_parameters():
        if parameter.requires_grad_("lora" in name).requires_grad:
            parameter.data = parameter.data.to(dtype)


def trained(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def gradients(model: nn.Module, inputs: Config, weights: list[nn.Parameter]) -> list[Tensor]:
    """A forward pass under autocast and its backward pass. The loss is the prediction's energy."""
    is_like_flux = type(model).__name__.startswith(_LIKE_FLUX)
    with torch.enable_grad(), sdpa_kernel(_NOT_CUDNN) if is_like_flux else contextlib.nullcontext():
        with torch.autocast(weights[0].device.type, torch.bfloat16, weights[0].is_cuda):
            predictions = tree_leaves(model(**inputs))
        loss = torch.stack([y.float().square().mean() for y in predictions]).sum()
        return [*torch.autograd.grad(loss, weights, materialize_grads=True)]


@contextlib.contextmanager
def deterministic() -> Iterator[None]:
    """Otherwise attention's backward pass does not even repeat its own bits."""
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before)
