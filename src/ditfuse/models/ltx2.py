"""LTX-2: a video and an audio stream, each attending to itself, to text and to the other."""

from collections.abc import Sequence
from typing import Any

import torch
from diffusers.models.transformers import transformer_ltx2 as stock
from torch import Tensor, nn

from ditfuse.models import shared
from ditfuse.models.parts.attention import Tables, across_heads, attend, project_out
from ditfuse.models.parts.blocks import Tabled, modulated, residual_modulated
from ditfuse.ops.head.qk_norm_rope import apply_rope, qk_norm_rope
from ditfuse.ops.rope import Rope
from ditfuse.ops.row.modulate import gated_residual, modulate
from ditfuse.patching.recipe import Family, Recipe


def _tabled(table: Tensor, temb: Tensor) -> Tabled:
    return Tabled(temb.unflatten(2, (len(table), -1)), table.to(temb.device))


class _Stream:
    """The residual stream. Each branch is added in the kernel that normalises for the next one."""

    def __init__(self, x: Tensor, table: Tensor, temb: Tensor) -> None:
        self.x, self.take = x, _tabled(table, temb)
        self.pending: dict[str, Any] = {}

    def add(self, update: Tensor, gate: dict[str, Any] | None = None) -> None:
        self.pending = {"update": update, "gate": None, **(gate or {})}

    def read(self, norm: nn.Module, modulation: dict[str, Any] | None = None) -> Tensor:
        pending, self.pending = self.pending, {}
        if not pending:
            return modulated(norm, self.x, **(modulation or {}))
        self.x, y = residual_modulated(self.x, module=norm, **pending, **(modulation or {}))
        return y

    def attend_to_text(
        self, norm: nn.Module, attn: nn.Module, adaptive: bool, text: Tensor, mask: Tensor | None
    ) -> None:
        y = self.read(norm, self.take(shift=6, scale=7) if adaptive else None)
        y = attn(y, encoder_hidden_states=text, query_rotary_emb=None, attention_mask=mask)
        self.add(y, self.take(gate=8) if adaptive else None)

    def finish(self, norm: nn.Module, mlp: nn.Module) -> Tensor:
        y = mlp(self.read(norm, self.take(shift=3, scale=4)))
        return gated_residual(self.x, y, **self.take(gate=5))


def _modulated_text(text: Tensor, table: Tensor, temb: Tensor | None) -> Tensor:
    if temb is not None:
        return modulate(text, **_tabled(table, temb)(shift=0, scale=1))
    shift, scale = table.to(text.device, text.dtype).unbind(0)
    return modulate(text, scale, shift)


@Recipe(
    stock,
    "LTX2VideoTransformerBlock",
    restates=["LTX2VideoTransformerBlock.get_mod_params"],
    reviewed="e8cc87e3",
)
def block(
    block: Any,
    hidden_states: Tensor,
    audio_hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    audio_encoder_hidden_states: Tensor,
    temb: Tensor,
    temb_audio: Tensor,
    temb_ca_scale_shift: Tensor,
    temb_ca_audio_scale_shift: Tensor,
    temb_ca_gate: Tensor,
    temb_ca_audio_gate: Tensor,
    temb_prompt: Tensor | None = None,
    temb_prompt_audio: Tensor | None = None,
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
        y = part.read(norm, part.take(shift=0, scale=1))
        options = perturbation if block.perturbed_attn else {}
        y = attn(
            hidden_states=y,
            encoder_hidden_states=None,
            query_rotary_emb=tables,
            attention_mask=mask,
            **options,
        )
        part.add(y, part.take(gate=2))

    text, audio_text = encoder_hidden_states, audio_encoder_hidden_states
    if block.cross_attn_adaln:
        text = _modulated_text(text, block.prompt_scale_shift_table, temb_prompt)
        audio_text = _modulated_text(
            audio_text, block.audio_prompt_scale_shift_table, temb_prompt_audio
        )
    video.attend_to_text(
        block.norm2, block.attn2, block.video_cross_attn_adaln, text, encoder_attention_mask
    )
    audio.attend_to_text(
        block.audio_norm2,
        block.audio_attn2,
        block.audio_cross_attn_adaln,
        audio_text,
        audio_encoder_attention_mask,
    )

    if use_a2v_cross_attention or use_v2a_cross_attention:
        v, a = video.read(block.audio_to_video_norm), audio.read(block.video_to_audio_norm)
        v_table, a_table = (
            block.video_a2v_cross_attn_scale_shift_table,
            block.audio_a2v_cross_attn_scale_shift_table,
        )
        v_take, a_take = (
            _tabled(v_table[:4], temb_ca_scale_shift),
            _tabled(a_table[:4], temb_ca_audio_scale_shift),
        )
        if use_a2v_cross_attention:
            y = block.audio_to_video_attn(
                modulate(v, **v_take(scale=0, shift=1)),
                encoder_hidden_states=modulate(a, **a_take(scale=0, shift=1)),
                query_rotary_emb=ca_video_rotary_emb,
                key_rotary_emb=ca_audio_rotary_emb,
                attention_mask=a2v_cross_attention_mask,
            )
            video.add(y, _tabled(v_table[4:], temb_ca_gate)(gate=0))
        if use_v2a_cross_attention:
            y = block.video_to_audio_attn(
                modulate(a, **a_take(scale=2, shift=3)),
                encoder_hidden_states=modulate(v, **v_take(scale=2, shift=3)),
                query_rotary_emb=ca_audio_rotary_emb,
                key_rotary_emb=ca_video_rotary_emb,
                attention_mask=v2a_cross_attention_mask,
            )
            audio.add(y, _tabled(a_table[4:], temb_ca_audio_gate)(gate=0))
        del v, a
    return video.finish(block.norm3, block.ff), audio.finish(block.audio_norm3, block.audio_ff)


def _rope(attn: Any, tables: Sequence[Tensor]) -> Rope:
    cos, sin = tables[0].float(), tables[1].float()
    if attn.rope_type == "split":
        return Rope(cos.transpose(1, 2), sin.transpose(1, 2), "half", rounding="addcmul")
    return Rope(cos.unflatten(2, (attn.heads, -1)), sin.unflatten(2, (attn.heads, -1)))


def _queries_and_keys(
    attn: Any, q: Tensor, k: Tensor, q_tables: Tables, k_tables: Tables
) -> tuple[Tensor, Tensor]:
    if q_tables is None:
        return attn.norm_q(q).unflatten(2, (attn.heads, -1)), attn.norm_k(k).unflatten(
            2, (attn.heads, -1)
        )
    q, q_norm = across_heads(attn.norm_q, q, attn.heads)
    k, k_norm = across_heads(attn.norm_k, k, attn.heads)
    if k_tables is None:
        return qk_norm_rope(q, k, q_norm=q_norm, k_norm=k_norm, rope=_rope(attn, q_tables))
    return apply_rope(q, _rope(attn, q_tables), norm=q_norm), apply_rope(
        k, _rope(attn, k_tables), norm=k_norm
    )


@Recipe(
    stock,
    "LTX2Attention",
    processors=["LTX2AudioVideoAttnProcessor", "LTX2PerturbedAttnProcessor"],
    restates=["apply_interleaved_rotary_emb", "apply_split_rotary_emb"],
    reviewed="5d18f40a",
)
def attention(
    attn: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor | None = None,
    attention_mask: Tensor | None = None,
    query_rotary_emb: Tables = None,
    key_rotary_emb: Tables = None,
    perturbation_mask: Tensor | None = None,
    all_perturbed: Any = None,
) -> Tensor:
    x, mask = hidden_states, attention_mask
    context = x if encoder_hidden_states is None else encoder_hidden_states
    if mask is not None:
        prepared = attn.prepare_attention_mask(mask, context.shape[1], context.shape[0])
        mask = prepared.view(context.shape[0], attn.heads, -1, prepared.shape[-1])
    logits = None if attn.to_gate_logits is None else attn.to_gate_logits(x)

    # The linears run in stock's order, which offloading relies on to fetch weights ahead.
    perturbs = type(attn.processor) is stock.LTX2PerturbedAttnProcessor
    y = v = attn.to_v(context) if perturbs else x
    if all_perturbed is None:
        all_perturbed = perturbation_mask is not None and torch.all(perturbation_mask == 0)
    if not (perturbs and all_perturbed):
        q, k = attn.to_q(x), attn.to_k(context)
        v = v if perturbs else attn.to_v(context)
        q, k = _queries_and_keys(attn, q, k, query_rotary_emb, key_rotary_emb)
        y = attend(stock, attn, q, k, v.unflatten(2, (attn.heads, -1)), mask)
        if perturbs and perturbation_mask is not None:
            y = torch.lerp(v, y, perturbation_mask)

    if logits is not None:
        gates = (2.0 * logits.sigmoid())[..., None]
        y = modulate(y.unflatten(2, (attn.heads, -1)), gates, plus_one=False).flatten(2)
    return project_out(attn, y)


FAMILY = Family(blocks=[block], parts=[attention, *shared.MLP, *shared.NORMS])
