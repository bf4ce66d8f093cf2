"""LTX-2: a video and an audio stream, each attending to itself, to text and to the other."""

from collections.abc import Sequence
from typing import Any

import torch
from diffusers.models.transformers import transformer_ltx2 as stock
from torch import Tensor, nn

from ditfuse.models.parts import shared
from ditfuse.models.parts.attention import (
    Stream,
    Tables,
    across_heads,
    at_least_fp32,
    attend,
    mask_by_head,
    project_out,
    queries_and_keys,
    rotated,
)
from ditfuse.models.parts.blocks import (
    Operands,
    Tabled,
    gated,
    modulated,
    residual_modulated,
    scaled,
)
from ditfuse.ops.rope import Rope
from ditfuse.patching.arguments import Tokens
from ditfuse.patching.copies import name_of
from ditfuse.patching.family import Family
from ditfuse.patching.recipe import Declined, Recipe

_STREAM = (
    *("shift", "scale", "gate", "mlp_shift", "mlp_scale", "mlp_gate"),
    *("text_shift", "text_scale", "text_gate"),  # Only the later models have these three.
)
_CROSS = ("to_video_scale", "to_video_shift", "to_audio_scale", "to_audio_shift")


def _tabled(table: Tensor, temb: Tensor, names: Sequence[str]) -> Tabled:
    return Tabled(temb.unflatten(2, (len(table), -1)), table.to(temb.device), names)


class _Stream:
    """The residual stream. Each branch is added in the kernel that normalises for the next one."""

    def __init__(self, x: Tensor, table: Tensor, temb: Tensor) -> None:
        self.x, self.take = x, _tabled(table, temb, _STREAM)
        self.pending: Operands = {}

    def add(self, update: Tensor, gate: Operands | None = None) -> None:
        self.pending = {"update": update, "gate": None, **(gate or {})}

    def read(self, norm: nn.Module, modulation: Operands | None = None) -> Tensor:
        pending, self.pending = self.pending, {}
        if not pending:
            return modulated(norm, self.x, **(modulation or {}))
        self.x, y = residual_modulated(self.x, module=norm, **pending, **(modulation or {}))
        return y

    def read_for_text(self, norm: nn.Module, adaptive: bool) -> Tensor:
        return self.read(
            norm, self.take(shift="text_shift", scale="text_scale") if adaptive else None
        )

    def add_from_text(self, update: Tensor, adaptive: bool) -> None:
        self.add(update, self.take(gate="text_gate") if adaptive else None)

    def modulated_text(self, text: Tensor, table: Tensor, temb: Tensor | None) -> Tensor:
        if temb is not None:
            take = _tabled(table, temb, ("shift", "scale"))
            return scaled(text, **take(shift="shift", scale="scale"))
        shift, scale = table.to(self.x.device, self.x.dtype).unbind(0)
        return scaled(text, scale, shift)

    def finish(self, norm: nn.Module, mlp: nn.Module) -> Tensor:
        y = mlp(self.read(norm, self.take(shift="mlp_shift", scale="mlp_scale")))
        return gated(self.x, y, **self.take(gate="mlp_gate"))


@Recipe(
    stock,
    "LTX2VideoTransformerBlock",
    restates=["LTX2VideoTransformerBlock.get_mod_params"],
    reviewed="e8cc87e3",
)
def block(
    block: Any,
    hidden_states: Tokens,
    audio_hidden_states: Tokens,
    encoder_hidden_states: Tokens,
    audio_encoder_hidden_states: Tokens,
    temb: Tokens,
    temb_audio: Tokens,
    temb_ca_scale_shift: Tokens,
    temb_ca_audio_scale_shift: Tokens,
    temb_ca_gate: Tokens,
    temb_ca_audio_gate: Tokens,
    temb_prompt: Tokens | None = None,
    temb_prompt_audio: Tokens | None = None,
    video_rotary_emb: Tables = None,
    audio_rotary_emb: Tables = None,
    ca_video_rotary_emb: Tables = None,
    ca_audio_rotary_emb: Tables = None,
    encoder_attention_mask: Tensor | None = None,
    audio_encoder_attention_mask: Tensor | None = None,
    self_attention_mask: Tensor | None = None,
    audio_self_attention_mask: Tensor | None = None,
    a2v_cross_attention_mask: Tensor | None = None,
    v2a_cross_attention_mask: Tensor | None = None,
    use_a2v_cross_attention: bool = True,
    use_v2a_cross_attention: bool = True,
    perturbation_mask: Tensor | None = None,
    all_perturbed: Any = None,
) -> tuple[Tensor, Tensor]:
    video = _Stream(hidden_states, block.scale_shift_table, temb)
    audio = _Stream(audio_hidden_states, block.audio_scale_shift_table, temb_audio)

    perturbation = {"perturbation_mask": perturbation_mask, "all_perturbed": all_perturbed}
    for part, norm, attn, tables, mask in (
        (video, block.norm1, block.attn1, video_rotary_emb, self_attention_mask),
        (audio, block.audio_norm1, block.audio_attn1, audio_rotary_emb, audio_self_attention_mask),
    ):
        y = part.read(norm, part.take(shift="shift", scale="scale"))
        options = perturbation if block.perturbed_attn else {}
        y = attn(
            hidden_states=y,
            encoder_hidden_states=None,
            query_rotary_emb=tables,
            attention_mask=mask,
            **options,
        )
        part.add(y, part.take(gate="gate"))

    text, y = encoder_hidden_states, video.read_for_text(block.norm2, block.video_cross_attn_adaln)
    if block.cross_attn_adaln:
        text = video.modulated_text(text, block.prompt_scale_shift_table, temb_prompt)
    y = block.attn2(
        y, encoder_hidden_states=text, query_rotary_emb=None, attention_mask=encoder_attention_mask
    )
    video.add_from_text(y, block.video_cross_attn_adaln)

    text = audio_encoder_hidden_states
    y = audio.read_for_text(block.audio_norm2, block.audio_cross_attn_adaln)
    if block.cross_attn_adaln:
        text = audio.modulated_text(text, block.audio_prompt_scale_shift_table, temb_prompt_audio)
    y = block.audio_attn2(
        y,
        encoder_hidden_states=text,
        query_rotary_emb=None,
        attention_mask=audio_encoder_attention_mask,
    )
    audio.add_from_text(y, block.audio_cross_attn_adaln)

    if use_a2v_cross_attention or use_v2a_cross_attention:
        v, a = video.read(block.audio_to_video_norm), audio.read(block.video_to_audio_norm)
        v_table = block.video_a2v_cross_attn_scale_shift_table
        a_table = block.audio_a2v_cross_attn_scale_shift_table
        v_take = _tabled(v_table[:4], temb_ca_scale_shift, _CROSS)
        a_take = _tabled(a_table[:4], temb_ca_audio_scale_shift, _CROSS)
        if use_a2v_cross_attention:
            y = block.audio_to_video_attn(
                scaled(v, **v_take(scale="to_video_scale", shift="to_video_shift")),
                encoder_hidden_states=scaled(
                    a, **a_take(scale="to_video_scale", shift="to_video_shift")
                ),
                query_rotary_emb=ca_video_rotary_emb,
                key_rotary_emb=ca_audio_rotary_emb,
                attention_mask=a2v_cross_attention_mask,
            )
            video.add(y, _tabled(v_table[4:], temb_ca_gate, ["gate"])(gate="gate"))
        if use_v2a_cross_attention:
            y = block.video_to_audio_attn(
                scaled(a, **a_take(scale="to_audio_scale", shift="to_audio_shift")),
                encoder_hidden_states=scaled(
                    v, **v_take(scale="to_audio_scale", shift="to_audio_shift")
                ),
                query_rotary_emb=ca_audio_rotary_emb,
                key_rotary_emb=ca_video_rotary_emb,
                attention_mask=v2a_cross_attention_mask,
            )
            audio.add(y, _tabled(a_table[4:], temb_ca_audio_gate, ["gate"])(gate="gate"))
        del v, a
    return video.finish(block.norm3, block.ff), audio.finish(block.audio_norm3, block.audio_ff)


def _rope(attn: Any, tables: Sequence[Tensor], like: Tensor) -> Rope:
    """Split tables say themselves how many heads they turn, and that may not be `attn.heads`."""
    cos, sin = at_least_fp32(tables, like)
    if attn.rope_type == "split":
        return Rope(cos.transpose(1, 2), sin.transpose(1, 2), "half", rounding="addcmul")
    return Rope(cos.unflatten(2, (attn.heads, -1)), sin.unflatten(2, (attn.heads, -1)))


def _queries_and_keys(
    attn: Any, q: Tensor, k: Tensor, q_tables: Tables, k_tables: Tables
) -> tuple[Tensor, Tensor]:
    if q_tables is None:
        return modulated(attn.norm_q, q), modulated(attn.norm_k, k)
    q_rope = _rope(attn, q_tables, q)
    k_rope = q_rope if k_tables is None else _rope(attn, k_tables, k)
    q, q_norm = across_heads(attn.norm_q, q, q_rope.cos.shape[2])
    k, k_norm = across_heads(attn.norm_k, k, k_rope.cos.shape[2])
    if k_tables is None:
        q, k, _ = queries_and_keys(Stream(q, k, k, q_norm, k_norm, q_rope))
    else:
        q, k = rotated(q, q_norm, q_rope), rotated(k, k_norm, k_rope)
    return q.flatten(2), k.flatten(2)


def _knows_tables(attn: Any, x: Tensor, tables: Tables) -> bool:
    """Stock reshapes `x` to fit split tables, so they must have its samples and tokens."""
    if tables is None:
        return True
    shape = tables[0].shape
    if attn.rope_type == "split":
        return len(shape) == 4 and (shape[0], shape[2]) == x.shape[:2]
    return attn.rope_type == "interleaved" and len(shape) == 3


@Recipe(
    stock,
    "LTX2Attention",
    processors=["LTX2AudioVideoAttnProcessor", "LTX2PerturbedAttnProcessor"],
    restates=["apply_interleaved_rotary_emb", "apply_split_rotary_emb"],
    reviewed="5d18f40a decb3b9d",
)
def attention(
    attn: Any,
    hidden_states: Tokens,
    encoder_hidden_states: Tokens | None = None,
    attention_mask: Tensor | None = None,
    query_rotary_emb: Tables = None,
    key_rotary_emb: Tables = None,
    *,
    perturbation_mask: Tensor | None = None,
    all_perturbed: Any = None,
) -> Tensor | Declined:
    x, mask = hidden_states, attention_mask
    context = x if encoder_hidden_states is None else encoder_hidden_states
    key_tables = query_rotary_emb if key_rotary_emb is None else key_rotary_emb
    if not (_knows_tables(attn, x, query_rotary_emb) and _knows_tables(attn, context, key_tables)):
        return Declined("its rotary tables are not of a kind and shape that the recipe knows")
    mask = mask_by_head(attn, mask, context)
    logits = None if attn.to_gate_logits is None else attn.to_gate_logits(x)

    # The linears run in stock's order, which offloading relies on to fetch weights ahead.
    perturbs = name_of(attn.processor) == "LTX2PerturbedAttnProcessor"
    y = v = attn.to_v(context) if perturbs else x
    if perturbs and all_perturbed is None:
        all_perturbed = perturbation_mask is not None and torch.all(perturbation_mask == 0)
    if not (perturbs and all_perturbed):
        q, k = attn.to_q(x), attn.to_k(context)
        v = v if perturbs else attn.to_v(context)
        q, k = _queries_and_keys(attn, q, k, query_rotary_emb, key_rotary_emb)
        q, k, by_head = (part.unflatten(2, (attn.heads, -1)) for part in (q, k, v))
        y = attend(stock, attn, q, k, by_head, mask)
        if perturbs and perturbation_mask is not None:
            y = torch.lerp(v, y, perturbation_mask)

    if logits is not None:
        gates = (2.0 * torch.sigmoid(logits))[..., None]
        y = scaled(y.unflatten(2, (attn.heads, -1)), gates, plus_one=False).flatten(2)
    return project_out(attn, y)


FAMILY = Family(blocks=[block], parts=[attention, shared.gelu_layer, *shared.NORMS])
