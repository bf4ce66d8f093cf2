"""Each family at its published size and at a small one, with seeded random weights and inputs."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from ditfuse.samples import calls
from ditfuse.samples.calls import Config, Grid, Maker
from ditfuse.samples.weights import seeded


@dataclass(frozen=True)
class Sample:
    """A model's configuration, the size of its input, and how it is called."""

    title: str
    class_name: str
    config: Config
    grid: Grid
    text: int
    conditioning: Callable[[Maker, Any], Config]
    narrow: Config = field(repr=False)
    time_scale: float = 1000.0
    latent_key: str = "hidden_states"
    time_key: str = "timestep"

    def with_config(self, **changes: object) -> "Sample":
        return replace(self, config=self.config | changes)

    def shallow(self, blocks: int) -> "Sample":
        """The same width, with that many blocks of each kind."""
        counts = {key: blocks for key in self.config if re.fullmatch("n.*(layers|blocks)", key)}
        places = {
            key: [place for place in value if place < blocks]
            for key, value in self.config.items()
            if key in ("vace_layers", "control_layers_places")
        }
        if "llama_layers" in self.config:  # HiDream has one for each block.
            places["llama_layers"] = [*range(2 * blocks)]
        return self.with_config(**counts, **places)

    def small(self) -> "Sample":
        """Two heads of the real size and a few tokens, for a CPU."""
        grid = (min(self.grid[0], 2), 3, 4 if self.grid[0] == 1 else 2)
        return replace(
            self.shallow(1).with_config(**self.narrow),
            title=f"A small {self.title}",
            grid=grid,
            text=8,
        )

    def model(self, dtype: torch.dtype, device: torch.device | str) -> Any:
        import diffusers

        return seeded(lambda: getattr(diffusers, self.class_name)(**self.config), dtype, device)

    def inputs(
        self, model: Any, dtype: torch.dtype, device: torch.device | str, batch: int = 1
    ) -> Config:
        """The keywords of one step, halfway through the denoising."""
        make = Maker(batch, self.grid, self.text, dtype, torch.device(device))
        timestep = make.constant(0.5 * self.time_scale)
        given = {self.time_key: timestep, "return_dict": False}
        return given | self.conditioning(make, getattr(model, "config", self.config))

    def predict(self, model: nn.Module, inputs: Config, latents: Tensor, sigma: Tensor) -> Tensor:
        timestep = (
            (sigma * self.time_scale).to(inputs[self.time_key]).expand_as(inputs[self.time_key])
        )
        output = model(**inputs | {self.latent_key: latents, self.time_key: timestep})
        prediction = output if isinstance(output, Tensor) else output[0]
        prediction = torch.stack(prediction) if isinstance(prediction, list) else prediction
        # Qwen-Image 2.1 predicts for the prompt too, and HunyuanVideo 1.5 for its first channels.
        missing = latents.shape[1] - prediction.shape[1]
        if missing > 0:
            return torch.cat([prediction, torch.zeros_like(latents[:, :missing])], 1)
        return prediction[:, -missing:]


_TWO_HEADS = {"num_attention_heads": 2}
_NARROW_H3 = _TWO_HEADS | {
    "hidden_size": 192,
    "ffn_dim": 256,
    "text_dim": 32,
    "time_embed_hidden_dim": 64,
    "time_embed_dim": 32,
}
_NARROW_WAN = _TWO_HEADS | {"ffn_dim": 384, "text_dim": 32, "rope_max_seq_len": 32}
SAMPLES = {
    "flux2": Sample(
        "FLUX.2 klein 4B",
        "Flux2Transformer2DModel",
        {
            "num_attention_heads": 24,
            "num_layers": 5,
            "num_single_layers": 20,
            "joint_attention_dim": 7680,
            "guidance_embeds": False,
        },
        (1, 64, 64),
        512,
        calls.flux2,
        _TWO_HEADS | {"joint_attention_dim": 32},
        time_scale=1.0,
    ),
    "flux": Sample(
        "FLUX.1",
        "FluxTransformer2DModel",
        {"num_layers": 19, "num_single_layers": 38, "guidance_embeds": True},
        (1, 64, 64),
        512,
        calls.flux,
        _TWO_HEADS | {"joint_attention_dim": 32},
        time_scale=1.0,
    ),
    "qwen-image": Sample(
        "Qwen-Image",
        "QwenImageTransformer2DModel",
        {"num_layers": 60},
        (1, 64, 64),
        128,
        calls.qwen_image,
        _TWO_HEADS | {"joint_attention_dim": 32},
        time_scale=1.0,
    ),
    "wan": Sample(
        "Wan 2.1 1.3B",
        "WanTransformer3DModel",
        {"num_attention_heads": 12, "ffn_dim": 8960, "num_layers": 30},
        (21, 30, 52),
        512,
        calls.wan,
        _NARROW_WAN,
    ),
    "z-image": Sample(
        "Z-Image",
        "ZImageTransformer2DModel",
        {"n_layers": 30, "n_refiner_layers": 2},
        (1, 64, 64),
        128,
        calls.z_image,
        {"dim": 256, "n_heads": 2, "n_kv_heads": 2, "cap_feat_dim": 32},
        time_scale=1.0,
        latent_key="x",
        time_key="t",
    ),
    "sd3": Sample(
        "SD3.5 large",
        "SD3Transformer2DModel",
        {
            "num_attention_heads": 38,
            "num_layers": 38,
            "caption_projection_dim": 2432,
            "qk_norm": "rms_norm",
            "pos_embed_max_size": 64,
        },
        (1, 64, 64),
        333,
        calls.sd3,
        _TWO_HEADS
        | {
            "num_layers": 2,
            "caption_projection_dim": 128,
            "joint_attention_dim": 32,
            "pos_embed_max_size": 8,
        },
    ),
    "hunyuan-video": Sample(
        "HunyuanVideo",
        "HunyuanVideoTransformer3DModel",
        {"num_layers": 20, "num_single_layers": 40, "num_refiner_layers": 2},
        (16, 20, 32),
        256,
        calls.hunyuan_video,
        _TWO_HEADS | {"text_embed_dim": 32},
    ),
    "ltx2": Sample(
        "LTX-2",
        "LTX2VideoTransformer3DModel",
        {"num_layers": 48, "rope_type": "split"},
        (16, 16, 24),
        1024,
        calls.ltx2,
        _TWO_HEADS
        | {
            "audio_num_attention_heads": 2,
            "cross_attention_dim": 256,
            "audio_cross_attention_dim": 128,
            "caption_channels": 32,
        },
    ),
    "minimax-h3": Sample(
        "MiniMax-H3",
        "MiniMaxH3Transformer3DModel",
        {"num_layers": 50, "num_refiner_layers": 2},
        (8, 24, 42),
        256,
        calls.minimax_h3,
        _NARROW_H3,
        time_scale=1.0,
    ),
    "minimax-h3-image": Sample(
        "MiniMax-H3 for pictures",
        "MiniMaxH3ImageTransformer2DModel",
        {"num_layers": 50, "num_refiner_layers": 2},
        (1, 32, 32),
        256,
        calls.minimax_h3_image,
        _NARROW_H3,
        time_scale=1.0,
    ),
    "qwen-image21": Sample(
        "Qwen-Image 2.1",
        "QwenImage21Transformer2DModel",
        {"num_layers": 32},
        (1, 64, 64),
        128,
        calls.qwen_image21,
        _TWO_HEADS | {"context_in_dim": 32},
        time_scale=1.0,
    ),
    "krea2": Sample(
        "Krea 2",
        "Krea2Transformer2DModel",
        {"num_layers": 28},
        (1, 64, 64),
        512,
        calls.krea2,
        _TWO_HEADS
        | {
            "num_key_value_heads": 1,
            "intermediate_size": 256,
            "text_hidden_dim": 128,
            "num_text_layers": 2,
            "text_num_attention_heads": 1,
            "text_num_key_value_heads": 1,
            "text_intermediate_size": 128,
            "num_layerwise_text_blocks": 1,
            "num_refiner_text_blocks": 1,
        },
        time_scale=1.0,
    ),
    "flux3": Sample(
        "FLUX.3",
        "Flux3Transformer2DModel",
        {"num_layers": 5, "num_single_layers": 28},
        (1, 64, 64),
        512,
        calls.flux3,
        _TWO_HEADS | {"joint_attention_dim": 32},
        time_scale=1.0,
    ),
    "wan-vace": Sample(
        "Wan 2.1 VACE 1.3B",
        "WanVACETransformer3DModel",
        {
            "num_attention_heads": 12,
            "ffn_dim": 8960,
            "num_layers": 30,
            "vace_layers": [*range(0, 30, 2)],
        },
        (21, 30, 52),
        512,
        calls.wan_vace,
        _NARROW_WAN,
    ),
    "chroma": Sample(
        "Chroma",
        "ChromaTransformer2DModel",
        {"num_layers": 19, "num_single_layers": 38},
        (1, 64, 64),
        512,
        calls.chroma,
        _TWO_HEADS
        | {"joint_attention_dim": 32, "approximator_hidden_dim": 64, "approximator_layers": 1},
        time_scale=1.0,
    ),
    "hunyuan-video15": Sample(
        "HunyuanVideo 1.5",
        "HunyuanVideo15Transformer3DModel",
        {"num_layers": 54, "num_refiner_layers": 2},
        (8, 30, 53),
        256,
        calls.hunyuan_video15,
        _TWO_HEADS | {"text_embed_dim": 32, "text_embed_2_dim": 32, "image_embed_dim": 32},
    ),
    "anima": Sample(
        "Anima",
        "CosmosTransformer3DModel",
        {
            "num_attention_heads": 16,
            "num_layers": 28,
            "extra_pos_embed_type": None,
            "concat_padding_mask": False,
        },
        (1, 64, 64),
        512,
        calls.cosmos,
        _TWO_HEADS | {"text_embed_dim": 32, "adaln_lora_dim": 16, "max_size": (4, 16, 16)},
        time_scale=1.0,
    ),
    "longcat-image": Sample(
        "LongCat-Image",
        "LongCatImageTransformer2DModel",
        {"num_layers": 10, "num_single_layers": 20},
        (1, 64, 64),
        512,
        calls.flux_like,
        _TWO_HEADS | {"joint_attention_dim": 32},
        time_scale=1.0,
    ),
    "ovis-image": Sample(
        "Ovis-Image",
        "OvisImageTransformer2DModel",
        {"num_layers": 6, "num_single_layers": 27},
        (1, 64, 64),
        256,
        calls.flux_like,
        _TWO_HEADS | {"joint_attention_dim": 32},
        time_scale=1.0,
    ),
    "fibo": Sample(
        "Bria Fibo",
        "BriaFiboTransformer2DModel",
        {"num_layers": 8, "num_single_layers": 38, "in_channels": 48},
        (1, 64, 64),
        512,
        calls.fibo,
        _TWO_HEADS | {"joint_attention_dim": 32, "text_encoder_dim": 32},
    ),
    "skyreels-v2": Sample(
        "SkyReels V2 1.3B",
        "SkyReelsV2Transformer3DModel",
        {"num_attention_heads": 12, "ffn_dim": 8960, "num_layers": 30},
        (25, 34, 60),
        512,
        calls.wan,
        _NARROW_WAN,
    ),
    "sana": Sample(
        "Sana 1.6B",
        "SanaTransformer2DModel",
        {"num_layers": 20},
        (1, 32, 32),
        300,
        calls.sana,
        {
            "num_attention_heads": 4,
            "num_cross_attention_heads": 2,
            "cross_attention_head_dim": 64,
            "cross_attention_dim": 128,
            "caption_channels": 32,
        },
    ),
    "cogvideox": Sample(
        "CogVideoX 5B",
        "CogVideoXTransformer3DModel",
        {"num_attention_heads": 48, "num_layers": 42, "use_rotary_positional_embeddings": True},
        (13, 30, 45),
        226,
        calls.cogvideox,
        _TWO_HEADS | {"text_embed_dim": 32, "time_embed_dim": 32},
    ),
    "ltx": Sample(
        "LTX-Video 2B",
        "LTXVideoTransformer3DModel",
        {"num_layers": 28},
        (21, 16, 22),
        128,
        calls.ltx,
        _TWO_HEADS | {"cross_attention_dim": 128, "caption_channels": 32},
    ),
    "kandinsky5": Sample(
        "Kandinsky 5 Lite",
        "Kandinsky5Transformer3DModel",
        {
            "in_visual_dim": 16,
            "out_visual_dim": 16,
            "model_dim": 1792,
            "ff_dim": 7168,
            "num_text_blocks": 2,
            "num_visual_blocks": 32,
        },
        (31, 32, 48),
        256,
        calls.kandinsky5,
        {"model_dim": 128, "ff_dim": 256, "time_dim": 32, "in_text_dim": 32, "in_text_dim2": 32},
    ),
    "hidream": Sample(
        "HiDream-I1",
        "HiDreamImageTransformer2DModel",
        {
            "num_layers": 16,
            "num_single_layers": 32,
            "patch_size": 2,
            "in_channels": 16,
            "caption_channels": (4096, 4096),
            "axes_dims_rope": (64, 32, 32),
            "llama_layers": (*range(32), *[31] * 16),
            "force_inference_output": True,
        },
        (1, 64, 64),
        128,
        calls.hidream,
        _TWO_HEADS | {"caption_channels": (32, 32), "text_emb_dim": 32, "max_resolution": (16, 16)},
        time_key="timesteps",
    ),
    "sdxl": Sample(
        "SDXL",
        "UNet2DConditionModel",
        {
            "block_out_channels": (320, 640, 1280),
            "down_block_types": ("DownBlock2D", *["CrossAttnDownBlock2D"] * 2),
            "up_block_types": (*["CrossAttnUpBlock2D"] * 2, "UpBlock2D"),
            "transformer_layers_per_block": (1, 2, 10),
            "attention_head_dim": (5, 10, 20),
            "cross_attention_dim": 2048,
            "use_linear_projection": True,
            "addition_embed_type": "text_time",
            "addition_time_embed_dim": 256,
            "projection_class_embeddings_input_dim": 2816,
        },
        (1, 64, 64),
        77,
        calls.sdxl,
        {
            "block_out_channels": (16, 32),
            "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
            "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"),
            "layers_per_block": 1,
            "transformer_layers_per_block": 1,
            "attention_head_dim": 2,
            "norm_num_groups": 2,
            "cross_attention_dim": 32,
            "addition_time_embed_dim": 8,
            "projection_class_embeddings_input_dim": 64,
        },
        latent_key="sample",
    ),
}
