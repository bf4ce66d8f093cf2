"""Models with seeded random weights."""

import math
from collections.abc import Callable
from typing import Any

import torch


def seeded(build: Callable[[], Any], dtype: torch.dtype, device: torch.device | str) -> Any:
    """The model that `build` makes, in the mix of dtypes that `from_pretrained` would leave."""
    from accelerate import init_empty_weights

    with init_empty_weights():
        model = build()
    in_fp32 = set(getattr(model, "_keep_in_fp32_modules", None) or ())
    if type(model).__module__.startswith("transformers.") and dtype != torch.float16:
        in_fp32.clear()
    generator, weights = torch.Generator(device).manual_seed(0), {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        noise = torch.randn(parameter.shape, generator=generator, device=device)
        if parameter.dim() > 1:
            noise /= math.sqrt(parameter[0].numel())
        else:  # Norm weights of 1 would hide a wrong rounding.
            noise = noise * 0.1 + name.endswith("weight")
        weights[name] = noise if in_fp32 & set(name.split(".")) else noise.to(dtype)
    model.load_state_dict(weights, strict=False, assign=True)
    return model.to(device).eval()
