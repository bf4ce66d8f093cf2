"""A whole FLUX.2 klein pipeline with seeded random weights, which needs no download."""

from typing import Any

import torch

from ditfuse.samples.autoencoders import AUTOENCODERS
from ditfuse.samples.denoisers import SAMPLES
from ditfuse.samples.text_encoders import TEXT_ENCODERS

TITLE = "FLUX.2 klein 4B with Qwen3-4B"


def byte_tokenizer() -> Any:
    from tokenizers.pre_tokenizers import ByteLevel
    from transformers import Qwen2Tokenizer

    tokens = [*sorted(ByteLevel.alphabet()), "<|endoftext|>"]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    return Qwen2Tokenizer(vocab=vocabulary, merges=[], chat_template="{{ messages[0]['content'] }}")


def klein(dtype: torch.dtype, device: torch.device | str, small: bool = False) -> Any:
    from diffusers import FlowMatchEulerDiscreteScheduler, Flux2KleinPipeline

    text, denoiser, vae = TEXT_ENCODERS["qwen3"], SAMPLES["flux2"], AUTOENCODERS["flux2"]
    if small:  # The pipeline reads the text encoder's layers 9, 18 and 27.
        text = text.small().with_config(num_hidden_layers=28, hidden_size=8, head_dim=8)
        denoiser = denoiser.small().with_config(in_channels=16, joint_attention_dim=24)
        vae = vae.small()
    pipeline = Flux2KleinPipeline(
        scheduler=FlowMatchEulerDiscreteScheduler(),
        vae=vae.model(dtype, device),
        text_encoder=text.model(dtype, device),
        tokenizer=byte_tokenizer(),
        transformer=denoiser.model(dtype, device),
        is_distilled=True,
    )
    if small:
        pipeline.default_sample_size = 8
    return pipeline
