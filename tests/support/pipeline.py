"""A FLUX.2 klein pipeline that is small enough for a CPU, and needs no download."""

import torch
from diffusers import AutoencoderKLFlux2, FlowMatchEulerDiscreteScheduler, Flux2KleinPipeline
from tokenizers.pre_tokenizers import ByteLevel
from transformers import Qwen2Tokenizer, Qwen3Config, Qwen3ForCausalLM

from ditfuse.samples.denoisers import SAMPLES


def tiny_pipeline():
    vocabulary = {
        token: number
        for number, token in enumerate([*sorted(ByteLevel.alphabet()), "<|endoftext|>"])
    }
    tokenizer = Qwen2Tokenizer(
        vocab=vocabulary, merges=[], chat_template="{{ messages[0]['content'] }}"
    )
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 8}
    encoder = Qwen3Config(
        vocab_size=257, hidden_size=8, intermediate_size=8, num_hidden_layers=28, **heads
    )
    vae = AutoencoderKLFlux2(
        down_block_types=["DownEncoderBlock2D"],
        up_block_types=["UpDecoderBlock2D"],
        block_out_channels=[4],
        layers_per_block=1,
        latent_channels=1,
        norm_num_groups=1,
    )
    sample = SAMPLES["flux2"].small().with_config(in_channels=4, joint_attention_dim=24)
    pipeline = Flux2KleinPipeline(
        scheduler=FlowMatchEulerDiscreteScheduler(),
        vae=vae.eval(),
        text_encoder=Qwen3ForCausalLM(encoder).eval(),
        tokenizer=tokenizer,
        transformer=sample.model(torch.bfloat16, "cpu"),
        is_distilled=True,
    )
    pipeline.default_sample_size = 8
    return pipeline.to(dtype=torch.bfloat16)
