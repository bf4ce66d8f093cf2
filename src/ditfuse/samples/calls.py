"""The keywords with which each kind of denoiser is called, as seeded noise."""

import math
from typing import Any

import torch
from torch import Tensor

Config = dict[str, Any]
Grid = tuple[int, int, int]
"""Frames, height and width, in tokens."""


class Maker:
    """Makes the inputs of one batch."""

    def __init__(
        self, batch: int, grid: Grid, text: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.batch, self.grid, self.text, self.dtype, self.device = batch, grid, text, dtype, device
        self._generator = torch.Generator().manual_seed(1)

    def noise(self, *shape: int) -> Tensor:
        return torch.randn(self.batch, *shape, generator=self._generator).to(
            self.device, self.dtype
        )

    def tokens(self, channels: int) -> Tensor:
        return self.noise(math.prod(self.grid), channels)

    def video(self, channels: int) -> Tensor:
        """Latents that 2 × 2 patches turn into the grid."""
        return self.noise(channels, self.grid[0], 2 * self.grid[1], 2 * self.grid[2])

    def picture(self, channels: int) -> Tensor:
        return self.video(channels)[:, :, 0]

    def constant(self, value: float) -> Tensor:
        return torch.full((self.batch,), value, device=self.device)

    def ids(self, *sizes: int) -> Tensor:
        return torch.cartesian_prod(*map(torch.arange, sizes)).to(self.device)

    def text_mask(self) -> Tensor:
        """Each sample's prompt is a token shorter than the one before."""
        lengths = self.text - 1 - torch.arange(self.batch)
        return (torch.arange(self.text) < lengths[:, None]).to(self.device)


def flux2(make: Maker, config: Any) -> Config:
    return {
        "hidden_states": make.tokens(config.in_channels),
        "encoder_hidden_states": make.noise(make.text, config.joint_attention_dim),
        "img_ids": make.ids(*make.grid, 1).expand(make.batch, -1, -1),
        "txt_ids": make.ids(1, 1, 1, make.text).expand(make.batch, -1, -1),
        "guidance": make.constant(4.0) if config.guidance_embeds else None,
    }


def flux_like(make: Maker, config: Any) -> Config:
    return {
        "hidden_states": make.tokens(config.in_channels),
        "encoder_hidden_states": make.noise(make.text, config.joint_attention_dim),
        "img_ids": make.ids(*make.grid),
        "txt_ids": make.ids(make.text, 1, 1),
    }


def flux(make: Maker, config: Any) -> Config:
    return flux_like(make, config) | {
        "pooled_projections": make.noise(config.pooled_projection_dim),
        "guidance": make.constant(3.5),
    }


def qwen_image(make: Maker, config: Any) -> Config:
    return {
        "hidden_states": make.tokens(config.in_channels),
        "encoder_hidden_states": make.noise(make.text, config.joint_attention_dim),
        "img_shapes": [[(1, *make.grid[1:])] * make.grid[0]] * make.batch,
    }


def wan(make: Maker, config: Any) -> Config:
    return {
        "hidden_states": make.video(config.in_channels),
        "encoder_hidden_states": make.noise(make.text, config.text_dim),
        "encoder_hidden_states_image": make.noise(make.text // 2, config.image_dim)
        if config.image_dim
        else None,
    }


def z_image(make: Maker, config: Any) -> Config:
    return {
        "x": make.video(config.in_channels),
        "cap_feats": list(make.noise(make.text, config.cap_feat_dim)),
    }


def sd3(make: Maker, config: Any) -> Config:
    return {
        "hidden_states": make.picture(config.in_channels),
        "encoder_hidden_states": make.noise(make.text, config.joint_attention_dim),
        "pooled_projections": make.noise(config.pooled_projection_dim),
    }


def hunyuan_video(make: Maker, config: Any) -> Config:
    return {
        "hidden_states": make.video(config.in_channels),
        "encoder_hidden_states": make.noise(make.text, config.text_embed_dim),
        "encoder_attention_mask": make.text_mask(),
        "pooled_projections": make.noise(config.pooled_projection_dim),
        "guidance": make.constant(6000.0),
    }


def ltx2(make: Maker, config: Any) -> Config:
    audio_tokens = 8 * make.grid[0]
    return {
        "hidden_states": make.tokens(config.in_channels),
        "audio_hidden_states": make.noise(audio_tokens, config.audio_in_channels),
        "encoder_hidden_states": make.noise(make.text, config.caption_channels),
        "audio_encoder_hidden_states": make.noise(make.text, config.caption_channels),
        "encoder_attention_mask": make.text_mask(),
        "sigma": make.constant(500.0),
        "audio_num_frames": audio_tokens,
        **dict(zip(("num_frames", "height", "width"), make.grid)),
    }


def _packed(make: Maker, config: Any, **counts: int) -> Config:
    """MiniMax-H3 packs all modalities into one sequence, and each has a timestep of its own."""
    sizes = torch.tensor([*counts.values()])
    kinds = torch.arange(len(sizes)).repeat_interleave(sizes).to(make.device)
    places = torch.arange(len(kinds), device=make.device)
    return {
        "hidden_states": make.tokens(config.in_channels * math.prod(config.patch_size)),
        "encoder_hidden_states": make.noise(make.text, config.text_dim),
        "timestep": torch.linspace(0.3, 0.7, len(sizes), device=make.device),
        "timestep_indices": kinds,
        "token_tags": kinds,
        "position_ids": torch.stack([places // 64, places // 8 % 8, places % 8], 1),
    } | {f"{name}_indices": own for name, own in zip(counts, places.split(sizes.tolist()))}


def minimax_h3(make: Maker, config: Any) -> Config:
    audio = 8 * make.grid[0]
    packed = _packed(make, config, video=math.prod(make.grid), text=make.text, audio=audio)
    return packed | {"audio_hidden_states": make.noise(audio, config.audio_in_channels)}


def minimax_h3_image(make: Maker, config: Any) -> Config:
    packed = _packed(make, config, image=math.prod(make.grid), text=make.text)
    return packed | {"pdd_step_index": 1}


def qwen_image21(make: Maker, config: Any) -> Config:
    """Each frame but the last is a picture to edit. A slot of the prompt holds four tokens."""
    pictures, slots = make.grid[0], make.grid[1] * make.grid[2] // 4
    is_picture = [False] * (make.text - 1) + [True] * slots * (pictures - 1) + [False]
    return {
        "hidden_states": make.tokens(config.in_channels),
        "encoder_hidden_states": make.noise(len(is_picture), config.context_in_dim),
        "img_shapes": [[(1, *make.grid[1:])] * pictures] * make.batch,
        "img_mask": torch.tensor([is_picture + [True] * slots] * make.batch, device=make.device),
    }


def krea2(make: Maker, config: Any) -> Config:
    text = make.noise(make.text, config.num_text_layers, config.text_hidden_dim)
    return {
        "hidden_states": make.tokens(config.in_channels),
        "encoder_hidden_states": text,
        "encoder_attention_mask": make.text_mask(),
        "position_ids": torch.cat([0 * make.ids(make.text, 1, 1), make.ids(*make.grid)]),
    }


def flux3(make: Maker, config: Any) -> Config:
    return {
        "hidden_states": make.tokens(config.in_channels),
        "encoder_hidden_states": make.noise(make.text, config.joint_attention_dim),
        "img_ids": make.ids(*make.grid, 1),
        "txt_ids": make.ids(1, 1, 1, make.text),
        "target_timestep": make.constant(0.25) if config.flow_map else None,
    }


def chroma(make: Maker, config: Any) -> Config:
    pictures = torch.ones(make.batch, math.prod(make.grid), device=make.device)
    mask = torch.cat([make.text_mask(), pictures], 1).to(make.dtype)
    return flux_like(make, config) | {"attention_mask": mask}


def wan_vace(make: Maker, config: Any) -> Config:
    return wan(make, config) | {"control_hidden_states": make.video(config.vace_in_channels)}


def hunyuan_video15(make: Maker, config: Any) -> Config:
    return {
        "hidden_states": make.noise(config.in_channels, *make.grid),
        "encoder_hidden_states": make.noise(make.text, config.text_embed_dim),
        "encoder_attention_mask": make.text_mask(),
        "encoder_hidden_states_2": make.noise(make.text, config.text_embed_2_dim),
        "encoder_attention_mask_2": make.text_mask(),
        "image_embeds": make.noise(make.text // 2, config.image_embed_dim),
        "timestep": make.constant(500.0).to(make.dtype),
    }


def cosmos(make: Maker, config: Any) -> Config:
    """Without the padding mask's channel, for which stock needs torchvision."""
    return {
        "hidden_states": make.video(config.in_channels),
        "encoder_hidden_states": make.noise(make.text, config.text_embed_dim),
        "timestep": make.constant(0.5).to(make.dtype),
    }


def fibo(make: Maker, config: Any) -> Config:
    blocks = range(config.num_layers + config.num_single_layers)
    layers = [make.noise(make.text, config.text_encoder_dim) for _ in blocks]
    return flux_like(make, config) | {"text_encoder_layers": layers}


def sana(make: Maker, config: Any) -> Config:
    return {
        "hidden_states": make.noise(config.in_channels, *make.grid[1:]),
        "encoder_hidden_states": make.noise(make.text, config.caption_channels),
        "encoder_attention_mask": make.text_mask(),
    }


def cogvideox(make: Maker, config: Any) -> Config:
    angles = make.noise(math.prod(make.grid), config.attention_head_dim // 2)[0].float()
    angles = angles.repeat_interleave(2, -1)
    is_rotary = config.use_rotary_positional_embeddings
    return {
        "hidden_states": make.video(config.in_channels).transpose(1, 2).contiguous(),
        "encoder_hidden_states": make.noise(make.text, config.text_embed_dim),
        "image_rotary_emb": (angles.cos(), angles.sin()) if is_rotary else None,
    }


def ltx(make: Maker, config: Any) -> Config:
    return dict(zip(("num_frames", "height", "width"), make.grid)) | {
        "hidden_states": make.tokens(config.in_channels),
        "encoder_hidden_states": make.noise(make.text, config.caption_channels),
        "encoder_attention_mask": make.text_mask(),
    }


def kandinsky5(make: Maker, config: Any) -> Config:
    return {
        "hidden_states": make.video(config.in_visual_dim).movedim(1, -1).contiguous(),
        "encoder_hidden_states": make.noise(make.text, config.in_text_dim),
        "pooled_projections": make.noise(config.in_text_dim2),
        "visual_rope_pos": [make.ids(size) for size in make.grid],
        "text_rope_pos": make.ids(make.text),
    }


def hidream(make: Maker, config: Any) -> Config:
    t5, llama = config.caption_channels
    layers = [make.noise(make.text, llama) for _ in range(max(config.llama_layers) + 1)]
    return {
        "hidden_states": make.picture(config.in_channels),
        "encoder_hidden_states_t5": make.noise(make.text, t5),
        "encoder_hidden_states_llama3": torch.stack(layers),
        "pooled_embeds": make.noise(config.text_emb_dim),
    }


def unet(make: Maker, config: Any) -> Config:
    return {
        "sample": make.picture(config.in_channels),
        "encoder_hidden_states": make.noise(make.text, config.cross_attention_dim),
    }


def sdxl(make: Maker, config: Any) -> Config:
    pooled = config.projection_class_embeddings_input_dim - 6 * config.addition_time_embed_dim
    return unet(make, config) | {
        "added_cond_kwargs": {"text_embeds": make.noise(pooled), "time_ids": make.noise(6)},
    }
