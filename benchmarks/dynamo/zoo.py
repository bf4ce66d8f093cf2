"""The transformers of diffusers that have no sample: a small configuration and a call for each."""

import dataclasses
import inspect
import math
import re
from collections.abc import Callable
from typing import Any

import diffusers.models.transformers as transformers
import torch

from ditfuse.samples.calls import Config, Maker
from ditfuse.samples.denoisers import SAMPLES, Sample
from ditfuse.samples.others import OTHERS
from ditfuse.samples.weights import seeded

Call = Callable[[Maker, Any], Config]

_DEPTH = re.compile(r"(^|_)(n?layers|depth|blocks)$")
_TEXT_WIDTHS = (
    *("joint_attention_dim", "text_embed_dim", "text_dim", "caption_channels", "cap_feat_dim"),
    *("in_text_dim", "text_in_dim", "context_in_dim", "cross_attention_dim"),
)
_NARROW = {"num_attention_heads": 2, "ffn_dim": 256, "intermediate_size": 256, "ff_dim": 256}
_TEXT = 32

ZOO = {sample.class_name: sample.small() for sample in (*SAMPLES.values(), *OTHERS.values())}


def _add(name: str, call: Call, frames: int = 1, without: str = "", **changes: object) -> None:
    """One block of each kind, two heads and narrow text, unless `changes` say otherwise."""
    if not hasattr(transformers, name):
        return
    defaults = inspect.signature(getattr(transformers, name).__init__).parameters
    config: Config = {
        key: 1 for key, p in defaults.items() if _DEPTH.search(key) and type(p.default) is int
    }
    config |= {key: size for key, size in _NARROW.items() if key in defaults}
    config |= {key: _TEXT for key in _TEXT_WIDTHS if key in defaults}
    ZOO[name] = _Small(name, name, config | changes, (frames, 4, 4), 8, call, {}, without=without)


@dataclasses.dataclass(frozen=True)
class _Small(Sample):
    without: str = ""
    """The usual keywords that its forward does not take."""

    def model(self, dtype: torch.dtype, device: torch.device | str) -> Any:
        model = seeded(lambda: getattr(transformers, self.class_name)(**self.config), dtype, device)
        return model if getattr(model, "_keep_in_fp32_modules", None) else model.to(dtype)

    def inputs(self, *args: Any, **kwargs: Any) -> Config:
        given = super().inputs(*args, **kwargs)
        return {key: value for key, value in given.items() if key not in self.without.split()}


def _with(latents: str, **more: Callable[[Maker], object]) -> Call:
    """Latents of one of `Maker`'s forms, the text, and more."""

    def call(make: Maker, config: Any) -> Config:
        return {
            "hidden_states": getattr(make, latents)(config.get("in_channels") or 32),
            "encoder_hidden_states": make.noise(make.text, _TEXT),
        } | {key: own(make) for key, own in more.items()}

    return call


def _frames_first(make: Maker, config: Any) -> Config:
    given = _with("video")(make, config)
    return given | {"hidden_states": given["hidden_states"].transpose(1, 2)}


def _noise(*shape: int) -> Callable[[Maker], torch.Tensor]:
    return lambda make: make.noise(*shape)


def _pair(make: Maker) -> torch.Tensor:
    return make.constant(64.0)[:, None].repeat(1, 2).to(make.dtype)


def _time(make: Maker) -> torch.Tensor:
    return make.constant(0.5).to(make.dtype)


def _times(make: Maker, count: int) -> torch.Tensor:
    return make.constant(500.0)[:, None].repeat(1, count)


def _frame_times(make: Maker) -> torch.Tensor:
    return _times(make, make.grid[0])


def _count(make: Maker, *sizes: int) -> list[torch.Tensor]:
    return [torch.arange(size, device=make.device) for size in sizes]


def _numbered(make: Maker, count: int) -> torch.Tensor:
    return torch.arange(count, device=make.device).expand(make.batch, -1)


def _anyflow(make: Maker, config: Any) -> Config:
    times = {"timestep": _frame_times(make), "r_timestep": _frame_times(make)}
    return _frames_first(make, config) | times


def _cosmos3(make: Maker, config: Any) -> Config:
    """One sample, with its text and its picture packed into one sequence."""
    tokens = math.prod(make.grid)
    places, text, frames = _count(make, make.text + tokens, make.text, make.grid[0])
    return {
        "input_ids": text,
        "text_indexes": text,
        "position_ids": places.expand(3, -1),
        "und_len": make.text,
        "sequence_length": len(places),
        "vision_tokens": [make.video(config.latent_channel)[:1]],
        "vision_token_shapes": [make.grid],
        "vision_sequence_indexes": places[make.text :],
        "vision_mse_loss_indexes": places[make.text :],
        "vision_timesteps": _times(make, tokens)[0],
        "vision_noisy_frame_indexes": [frames],
    }


def _kandinsky_speech(make: Maker, config: Any) -> Config:
    """It takes one sample at a time."""
    video, (_, height, width) = make.video(16).movedim(1, -1)[:1], make.grid
    return {
        "hidden_states": video,
        "encoder_hidden_states": make.noise(make.text, _TEXT)[:1],
        "audio_hidden_states": make.noise(8, 32)[:1],
        "reference_hidden_states": video[:, :1],
        "memory_hidden_states": tuple(video[:, [0] * frames] for frames in (4, 2, 1)),
        "timestep": make.constant(500.0)[:1],
        "pooled_projections": make.noise(32)[:1],
        "visual_rope_pos": _count(make, *make.grid),
        "reference_rope_pos": _count(make, 1, height, width),
        "memory_rope_pos": tuple(_count(make, 1, height // by, width // by) for by in (4, 2, 1)),
        "text_rope_pos": _count(make, make.text)[0],
        "audio_rope_pos": _count(make, 8)[0] // 4,
    }


def _animate2_reference(make: Maker, config: Any) -> Config:
    return {
        "hidden_states": [*make.video(16)],
        "encoder_hidden_states": [*make.noise(make.text, _TEXT)],
        "condition_latents": [*make.video(20)],
        "kv_cache": transformers.transformer_wan_animate_2.WanAnimate2KVCache(config.num_layers),
        "kv_cache_mode": "extract",
        "seq_len": math.prod(make.grid),
        "offset_grid_sizes": torch.tensor([make.grid] * make.batch),
    }


def _protein(make: Maker, config: Any) -> Config:
    real = make.text_mask()
    return {
        "bb_ca": make.noise(make.text, 3),
        "local_latents": make.noise(make.text, config.latent_dim),
        "bb_ca_time": _time(make),
        "local_latents_time": _time(make),
        "padding_mask": real,
        "conditioning": {"is_in_context_conditioning": ~real, "supports_local_latent": real},
    }


_MASK = {"encoder_attention_mask": Maker.text_mask}
_IDS = {"img_ids": lambda m: m.ids(*m.grid), "txt_ids": lambda m: m.ids(m.text, 1, 1)}
_SIZES = dict.fromkeys(("target_size", "crop_coords"), _pair)
_MAPS = {"in_channels": 32, "attention_head_dim": 16, "norm_num_groups": 4}
_PATCHES = {"in_channels": 4, "out_channels": 4, "patch_size": 2, "sample_size": 8}
_ADA_SINGLE = {"norm_type": "ada_norm_single", "attention_head_dim": 32, "cross_attention_dim": 64}
_FRAME_SIZE = {"sample_height": 8, "sample_width": 8}
_HISTORY = {
    key: own
    for name, frames in {"clean": 1, "history_2x": 2, "history_4x": 4}.items()
    for key, own in {
        f"latents_{name}": _noise(16, frames, 8, 8),
        f"indices_latents_{name}": lambda m, frames=frames: _count(m, frames)[0],
    }.items()
}
_KANDINSKY = {"model_dim": 128, "in_text_dim2": 32, "time_dim": 64, "axes_dims": (16, 24, 24)}

# fmt: off
for _name in ("ChronoEdit", "SkyReelsV2", "Helios", "SanaVideo", "PAN2"):
    _add(f"{_name}Transformer3DModel", _with("video"), 2, **(
        {"cross_attention_dim": 224, "num_cross_attention_heads": 2} if "Sana" in _name else {}))
for _name in ("LongCatImage", "OvisImage"):
    _add(f"{_name}Transformer2DModel", _with("tokens", **_IDS))
_add("BriaTransformer2DModel", _with("tokens", **_IDS))
_add("BriaFiboTransformer2DModel",
     _with("tokens", **_IDS, text_encoder_layers=lambda m: [m.noise(m.text, 32)] * 2),
     text_encoder_dim=32)
_add("BriaFibo2Transformer2DModel",
     _with("picture", encoder_hidden_states=_noise(2, 8, 32), **_MASK), dim=256, n_heads=2,
     injection_layer_ids=(0,))
_add("AuraFlowTransformer2DModel", _with("picture"), caption_projection_dim=512, sample_size=8)
_add("ConsisIDTransformer3DModel", _frames_first, 2, max_text_seq_length=8, sample_frames=5,
     **_FRAME_SIZE)
_add("DiTTransformer2DModel", _with("picture", class_labels=lambda m: m.constant(3).long()),
     without="encoder_hidden_states", sample_size=8)
_add("PixArtTransformer2DModel", _with("picture", **_MASK), sample_size=8, cross_attention_dim=144)
_add("Transformer2DModel", _with("picture"), **_MAPS)
_add("DreamLiteTransformer2DModel", _with("picture"), **_MAPS)
_add("TransformerTemporalModel", _with("picture"), without="encoder_hidden_states",
     cross_attention_dim=None, **_MAPS)
_add("DualTransformer2DModel", _with("picture", encoder_hidden_states=_noise(77 + 257, 32)),
     **_MAPS)
_add("HunyuanDiT2DModel",
     _with("picture", text_embedding_mask=Maker.text_mask, encoder_hidden_states_t5=_noise(8, 32),
           text_embedding_mask_t5=Maker.text_mask, timestep=_time),
     in_channels=4, patch_size=2, sample_size=8, hidden_size=176, num_layers=4, text_len=8,
     text_len_t5=8, cross_attention_dim_t5=32, use_style_cond_and_image_meta_size=False)
_add("LatteTransformer3DModel", _with("video"), 2, video_length=2, **_PATCHES, **_ADA_SINGLE)
_add("AllegroTransformer3DModel", _with("video", **_MASK), 2, cross_attention_dim=192)
_add("LuminaNextDiT2DModel",
     _with("picture", encoder_mask=Maker.text_mask, image_rotary_emb=lambda m: torch.polar(
         *(m.noise(16, 16, 32)[0].float() for _ in range(2))), cross_attention_kwargs=lambda m: {}),
     hidden_size=128, num_kv_heads=1)
_add("PriorTransformer",
     _with("tokens", hidden_states=_noise(32), proj_embedding=_noise(32),
           attention_mask=Maker.text_mask), embedding_dim=32, num_embeddings=8)
_add("StableAudioDiTModel",
     _with("tokens", hidden_states=_noise(64, 16), global_hidden_states=_noise(1, 32),
           rotary_embedding=lambda m: tuple(m.noise(2, 17, 32)[0].float()), timestep=_time),
     num_key_value_attention_heads=1, global_states_input_dim=32, cross_attention_input_dim=32)
_add("StableAudio3DiTModel",
     _with("tokens", hidden_states=_noise(256, 16), global_hidden_states=_noise(32),
           timestep=_time),
     embed_dim=128, num_heads=2, cond_token_dim=32, global_cond_dim=32)
_add("T5FilmDecoder",
     lambda m, _: {"encodings_and_masks": [(m.noise(m.text, 64), m.text_mask())],
                   "decoder_input_tokens": m.noise(16, 128), "decoder_noise_time": m.constant(0.5)},
     without="timestep return_dict", d_model=64, num_heads=2, d_ff=128)
_add("AceStepTransformer1DModel",
     _with("tokens", hidden_states=_noise(16, 64), context_latents=_noise(16, 128), timestep=_time,
           timestep_r=_time), hidden_size=128, num_key_value_heads=1, encoder_hidden_size=32)
_add("MiniMaxMusic3RVQDepthDecoder", lambda m, _: {"inputs_embeds": m.noise(8, 128)},
     without="timestep return_dict", hidden_size=128)
_add("MiniMaxMusic3Transformer1DModel",
     _with("tokens", hidden_states=_noise(128, 8), timestep=_time), condition_dim=32,
     ff_inner_dim=256)
_add("LongCatAudioDiTTransformer", _with("tokens", hidden_states=_noise(16, 64), timestep=_time,
     **_MASK), dit_dim=128, dit_heads=2, dit_text_dim=32)
_add("AnyFlowTransformer3DModel", _anyflow, 2)
_add("CogView3PlusTransformer2DModel", _with("picture", original_size=_pair, **_SIZES))
_add("CogView4Transformer2DModel", _with("picture", original_size=_pair, **_SIZES))
_add("GlmImageTransformer2DModel",
     _with("picture", prior_token_id=lambda m: _numbered(m, m.grid[1] * m.grid[2]),
           prior_token_drop=lambda m: m.constant(0).bool(), **_SIZES))
_add("EasyAnimateTransformer3DModel", _with("video"), 2, in_channels=16, out_channels=16,
     patch_size=2)
_add("ErnieImageTransformer2DModel",
     _with("picture", text_bth=_noise(8, 32), text_lens=lambda m: m.constant(7).long(),
           timestep=_time), without="encoder_hidden_states", hidden_size=256, ffn_hidden_size=256)
_add("HiDreamImageTransformer2DModel",
     _with("picture", timesteps=_time, encoder_hidden_states_t5=_noise(8, 32),
           pooled_embeds=_noise(32),
           encoder_hidden_states_llama3=lambda m: torch.stack([m.noise(8, 32)] * 2)),
     without="timestep encoder_hidden_states", patch_size=2, in_channels=4, text_emb_dim=32,
     caption_channels=[32, 32], llama_layers=(0, 1), axes_dims_rope=(64, 32, 32),
     max_resolution=(16, 16))
_add("HunyuanVideoFramepackTransformer3DModel",
     _with("video", pooled_projections=_noise(768), image_embeds=_noise(4, 32), guidance=_time,
           indices_latents=lambda m: _count(m, 2)[0], **_MASK, **_HISTORY), 2,
     has_clean_x_embedder=True, has_image_proj=True, image_proj_dim=32)
_add("HunyuanImageTransformer2DModel", _with("picture", timestep=_time, **_MASK))
_add("Ideogram4Transformer2DModel",
     _with("tokens", encoder_hidden_states=lambda m: m.tokens(32), timestep=_time,
           position_ids=lambda m: m.ids(*m.grid).expand(m.batch, -1, -1),
           segment_ids=lambda m: 0 * _numbered(m, m.grid[1] * m.grid[2]),
           indicator=lambda m: 2 + _numbered(m, m.grid[1] * m.grid[2]) % 2), llm_features_dim=32)
_add("JoyImageEditTransformer3DModel", _with("video"), hidden_size=256)
_add("JoyImageEditPlusTransformer3DModel",
     _with("tokens", hidden_states=lambda m: m.noise(m.grid[1] * m.grid[2], 16, 1, 2, 2),
           shape_list=lambda m: [[m.grid]] * m.batch), hidden_size=256)
_add("Kandinsky5Transformer3DModel",
     _with("video", hidden_states=lambda m: m.video(4).movedim(1, -1),
           pooled_projections=_noise(32),
           visual_rope_pos=lambda m: _count(m, *m.grid),
           text_rope_pos=lambda m: _count(m, m.text)[0]), 2, **_KANDINSKY)
_add("Kandinsky6Transformer3DModel",
     _with("video", hidden_states=lambda m: m.video(33).movedim(1, -1),
           pooled_projections=_noise(32), audio_hidden_states=_noise(8, 20)), 2, **_KANDINSKY)
_add("Kandinsky6SRTransformer3DModel",
     _with("video", hidden_states=lambda m: m.noise(2, 8, 8, 129)), 2,
     without="encoder_hidden_states", model_dim=128, time_dim=64)
_add("MochiTransformer3DModel", _with("video", **_MASK), 2, num_layers=2, pooled_projection_dim=64)
_add("MotifVideoTransformer3DModel", _with("video", **_MASK), 2)
_add("NucleusMoEImageTransformer2DModel",
     _with("tokens", img_shapes=lambda m: [m.grid] * m.batch), num_layers=4, num_experts=4,
     moe_intermediate_dim=64)
_add("OmniGenTransformer2DModel",
     _with("picture", input_ids=lambda m: _numbered(m, m.text), input_img_latents=lambda m: [],
           input_image_sizes=lambda m: {}, timestep=_time, attention_mask=lambda m: None,
           position_ids=lambda m: _numbered(m, m.text + 1 + m.grid[1] * m.grid[2])),
     without="encoder_hidden_states", hidden_size=128, num_key_value_heads=2, vocab_size=16,
     pad_token_id=0, rope_scaling={"long_factor": [1.0] * 32, "short_factor": [1.0] * 32})
_add("PRXTransformer2DModel", _with("picture", attention_mask=Maker.text_mask), hidden_size=128,
     num_heads=2, axes_dim=[32, 32])
_add("WanAnimateTransformer3DModel",
     _with("video", pose_hidden_states=lambda m: m.video(16)[:, :, 1:],
           face_pixel_values=_noise(3, 4, 16, 16), encoder_hidden_states_image=_noise(4, 32)), 2,
     image_dim=32, motion_encoder_size=16, motion_encoder_channel_sizes={"4": 16, "8": 16,
           "16": 16},
     motion_style_dim=16, motion_dim=4, motion_encoder_dim=16, face_encoder_hidden_dim=32,
     inject_face_latents_blocks=1)
_add("SanaWMTransformer3DModel",
     _with("video", timestep=lambda m: _frame_times(m)[:, None], **_MASK), 2, hidden_size=224)
_add("SanaWMLTX2RefinerTransformer3DModel",
     _with("tokens", timestep=lambda m: _times(m, math.prod(m.grid)), **_MASK,
           video_rotary_emb=lambda m: tuple(m.tokens(256).float() for _ in range(2))),
     cross_attention_dim=256, audio_num_attention_heads=2, audio_cross_attention_dim=128)
_add("AnyFlowFARTransformer3DModel", lambda m, c: _anyflow(m, c) | {"chunk_partition": [1, 1]}, 2,
     chunk_partition=(1, 1))
_add("Cosmos3OmniTransformer", _cosmos3, without="timestep", hidden_size=256, vocab_size=16,
     num_key_value_heads=1)
_add("KandinskyS2VTransformer3DModel", _kandinsky_speech, 2, in_audio_dim=32, **_KANDINSKY)
_add("WanAnimate2Transformer3DModel", _animate2_reference, 2, dim=256, num_heads=2, text_len=8,
     use_img_emb=False)
_add("RFD4ProteinaTransformer", _protein, without="timestep", token_dim=64, nheads=2, dim_cond=32,
     pair_repr_dim=32, feats_seq=("xt_bb_ca", "xt_local_latents"),
     feats_cond_seq=("time_emb_bb_ca",), feats_pair_repr=("xt_bb_ca_pair_dists",))
# fmt: on


def unbuilt() -> list[str]:
    """The classes for which there is no entry."""
    classes = (name for name, own in vars(transformers).items() if isinstance(own, type))
    return sorted(set(classes) - set(ZOO))
