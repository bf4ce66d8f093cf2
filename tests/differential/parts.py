"""Draws a part of a pipeline, and calls for it: widths, sizes, strides and dtypes."""

import dataclasses
import importlib.util
from collections.abc import Callable
from typing import NamedTuple

import diffusers
import torch

from ditfuse.ops.channel import axes
from ditfuse.runtime.evidence import Noise
from ditfuse.samples import linears
from ditfuse.samples.autoencoders import AUTOENCODERS
from ditfuse.samples.denoisers import SAMPLES
from ditfuse.samples.text_encoders import TEXT_ENCODERS
from ditfuse.samples.training import deterministic, trained, with_trainable_lora
from tests.models.rig import tensors_of
from tests.support.tensors import laid_out

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


class Part(NamedTuple):
    title: str
    build: Callable
    """Makes the same model each time."""
    draw_call: Callable
    """Given a model, it describes a call, and gives a function that makes it on any such model."""


def strided(chance, x):
    """The same shape, as users hand it over."""
    how = chance.choice(["dense"] * 3 + ["last", "padded", "offset", "permuted", "expanded"])
    if how == "last":
        return how, axes.arranged(x, axes.channels_last(x.dim()))
    if how == "expanded":
        return how, x.narrow(chance.randrange(2), 0, 1).expand(x.shape)
    return how, laid_out(x, how)


def _installed(samples):
    return [name for name, sample in samples.items() if hasattr(diffusers, sample.class_name)]


def denoiser(chance, device, names=None, dtypes=DTYPES, heads=(1, 2, 2, 3)):
    name, dtype = chance.choice(names or _installed(SAMPLES)), chance.choice(dtypes)
    sample = SAMPLES[name].small()
    if "num_attention_heads" in sample.config:
        sample = sample.with_config(num_attention_heads=chance.choice(heads))

    def draw_call(model):
        grid = (sample.grid[0], chance.choice([2, 4, 6]), chance.choice([2, 3, 4]))
        sized = dataclasses.replace(sample, grid=grid, text=chance.choice([8, 11, 24]))
        inputs = sized.inputs(model, dtype, device, batch := chance.choice([1, 2, 3]))
        how, inputs[sample.latent_key] = strided(chance, inputs[sample.latent_key])
        return (batch, grid, sized.text, how), lambda model: model(**inputs)

    return Part(f"{name}, {dtype}, {sample.config}", lambda: sample.model(dtype, device), draw_call)


def weights(chance, device):
    part = denoiser(chance, device, ["flux2", "wan"], DTYPES[:2], heads=[2])
    count, rank, per_row = (
        chance.choice([1, 2, 3]),
        chance.choice([4, 16, 40]),
        chance.random() < 0.5,
    )
    form = chance.choice(["Q8_0", "Q4_0", "Q5_1"])
    kinds = {
        f"{count} LoRAs of rank {rank}": lambda m, names: linears.with_loras(m, names, count, rank),
        "fp8 storage": lambda m, _: m.enable_layerwise_casting(torch.float8_e4m3fn),
    }
    if importlib.util.find_spec("gguf"):
        kinds[form] = lambda model, names: linears.as_gguf(model, names, form)
    if importlib.util.find_spec("torchao") and device == "cuda":  # A CPU divides in another way.
        kinds[f"FP8, per row: {per_row}"] = lambda m, names: linears.as_float8(m, names, per_row)
    kind = chance.choice([*kinds, next(iter(kinds))])

    def build():
        torch.manual_seed(0)
        kinds[kind](model := part.build(), linears.block_linears(model))
        return model

    return part._replace(title=f"{kind} in {part.title}", build=build)


def training(chance, device):
    part = denoiser(chance, device, heads=[2])
    lora, checkpointed = chance.random() < 0.6, chance.random() < 0.5

    def build():
        torch.manual_seed(0)
        model = part.build()
        with_trainable_lora(model, r=4) if lora else model.train().requires_grad_()
        if checkpointed and model._supports_gradient_checkpointing:
            model.enable_gradient_checkpointing()
        return model

    def draw_call(model):
        description, forward = part.draw_call(model)

        def call(model):
            with torch.inference_mode(False), deterministic():
                results = tensors_of(forward(model))
                seeds = [y.detach().sin() for y in results]
                found = torch.autograd.grad(results, trained(model), seeds, allow_unused=True)
            return results, found

        return description, call

    title = f"training {part.title}, LoRA: {lora}, checkpointed: {checkpointed}"
    return Part(title, build, draw_call)


def _widened(config, width):
    """Its narrowest layers get that many channels, in place of 8."""
    wide = {key: width for key in ("base_dim", "decoder_base_dim") if key in config}
    lists = (key for key in config if key.endswith("block_out_channels"))
    return config | wide | {key: tuple(n * width // 8 for n in config[key]) for key in lists}


def vae(chance, device):
    name, width = chance.choice(_installed(AUTOENCODERS)), chance.choice([8, 12, 32])
    dtype = chance.choice([*DTYPES, torch.float32])
    sample = AUTOENCODERS[name].small()
    sample = dataclasses.replace(sample, config=_widened(sample.config, width))
    on_ties, last = chance.random() < 0.5, chance.random() < 0.2

    def build():
        model = sample.model(dtype, device)
        for weight in model.parameters():
            if on_ties and weight.dtype == torch.float32:
                weight.data = Noise(weight.device).on_ties(weight.data)
            if last and weight.dim() > 3:
                weight.data = axes.arranged(weight.data, axes.channels_last(weight.dim()))
        return model

    def draw_call(model):
        direction, batch = chance.choice(["decode", "decode", "encode"]), chance.choice([1, 1, 2])
        batch = 1 if name == "hunyuan-video15" else batch  # Stock's mask does not fit more.
        *outer, _, width = sample.latent_shape if direction == "decode" else sample.pixel_shape
        ratio = width // sample.latent_shape[-1]
        shape = (batch, *outer, *(ratio * chance.choice([1, 2, 3, 4, 8]) for _ in range(2)))
        how, x = strided(chance, torch.randn(shape).to(device, dtype))

        def call(model):
            (y,) = getattr(model, direction)(x, return_dict=False)
            return getattr(y, "parameters", y)

        return (direction, shape, how), call

    return Part(f"{name}, {dtype}, {width} wide, ties: {on_ties}, last: {last}", build, draw_call)


def text_encoder(chance, device):
    name, dtype = chance.choice([*TEXT_ENCODERS]), chance.choice(DTYPES)
    sample, width = TEXT_ENCODERS[name].small(), chance.choice([64, 136, 320])
    if name == "qwen2.5-vl":  # Its positions need heads of 128.
        width = 256
    sample = sample.with_config(**{"d_model" if "t5" in name else "hidden_size": width})

    def draw_call(model):
        size = {"tokens": chance.choice([1, 3, 20, 77]), "batch": chance.choice([1, 2])}
        inputs = sample.inputs(device=device, **size) | {"output_hidden_states": True}
        inputs |= {} if "clip" in name else {"use_cache": False}
        return size, lambda model: model(**inputs).hidden_states

    return Part(f"{name}, {dtype}, {width} wide", lambda: sample.model(dtype, device), draw_call)


KINDS = [vae, denoiser, vae, weights, vae, text_encoder, training]
