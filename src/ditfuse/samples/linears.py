"""Gives a seeded model's linears the forms in which people load them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from ditfuse.ops.block_formats import GGUF_FORMATS


def block_linears(model: nn.Module) -> list[str]:
    return [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear)
        and "".join(name.split(".")[1:2]).isdigit()
        and "embedder" not in name
    ]


def with_loras(model: Any, names: Sequence[str], count: int, rank: int = 32) -> None:
    from peft import LoraConfig

    adapters = [f"adapter_{number}" for number in range(count)]
    for adapter in adapters:
        config = LoraConfig(r=rank, lora_alpha=rank, target_modules=names, init_lora_weights=False)
        model.add_adapter(config, adapter)
    model.set_adapters(adapters, [0.8] * count)
    model.eval().requires_grad_(False)


def as_gguf(model: Any, names: Sequence[str], format_name: str) -> None:
    """The blocks are random, with scales that keep the activations finite."""
    from diffusers.quantizers.gguf.utils import GGUFLinear, GGUFParameter, gguf

    form = GGUF_FORMATS[format_name]
    largest = 2 ** (form.low.bits + (form.high.bits if form.high else 0)) * (
        32 if form.scales else 1
    )
    for name in names:
        old = model.get_submodule(name)
        (rows, width), device = old.weight.shape, old.weight.device
        generator = torch.Generator(device).manual_seed(rows)
        data = torch.empty(rows * width // form.values, form.size, dtype=torch.uint8, device=device)
        data.random_(generator=generator)
        for at in {form.scale_at, form.minimum_at or form.scale_at}:
            scales = torch.randn(len(data), 1, generator=generator, device=device)
            data[:, at : at + 2] = (scales / (largest * width**0.5)).half().view(torch.uint8)
        with torch.device("meta"):
            new = GGUFLinear(width, rows, compute_dtype=old.weight.dtype)
        new.weight = GGUFParameter(
            data.view(rows, -1), quant_type=gguf.GGMLQuantizationType[format_name]
        )
        new.bias = old.bias
        model.set_submodule(name, new.eval())


def as_float8(model: Any, names: Sequence[str], per_row: bool) -> None:
    """What torchao's `Float8DynamicActivationFloat8WeightConfig` does, but on a CPU too."""
    from torchao.float8.inference import Float8MMConfig
    from torchao.quantization import Float8Tensor, PerRow, PerTensor
    from torchao.quantization.quantize_.workflows import QuantizeTensorToFloat8Kwargs

    granularity = PerRow() if per_row else PerTensor()
    for layer in map(model.get_submodule, names):
        if layer.in_features % 16 or layer.out_features % 16:
            continue
        weight = Float8Tensor.from_hp(
            layer.weight.detach(),
            granularity=granularity,
            mm_config=Float8MMConfig(use_fast_accum=True),
            act_quant_kwargs=QuantizeTensorToFloat8Kwargs(granularity=granularity),
        )
        layer.weight = nn.Parameter(weight, requires_grad=False)
