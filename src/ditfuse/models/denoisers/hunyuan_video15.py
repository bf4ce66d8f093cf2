"""HunyuanVideo 1.5: HunyuanVideo's double block, with a mask over both queries and keys."""

import dataclasses
from typing import Any

import torch.nn.functional as F
from diffusers.models.transformers import transformer_hunyuan_video15 as stock
from torch import Tensor

from ditfuse.models.denoisers import hunyuan_video
from ditfuse.models.parts.attention import (
    Tables,
    attend,
    joint,
    project,
    project_added,
    project_out,
    real_rope,
    stream,
)
from ditfuse.models.parts.masks import square_mask
from ditfuse.patching.arguments import Tokens
from ditfuse.patching.copies import copy_of
from ditfuse.patching.recipe import Recipe


@Recipe(
    stock,
    "Attention",
    processors=["HunyuanVideo15AttnProcessor2_0"],
    restates=["diffusers.models.embeddings:apply_rotary_emb"],
    reviewed="60ddde14 bb242102",
)
def attention(
    attn: Any,
    hidden_states: Tokens,
    encoder_hidden_states: Tokens,
    attention_mask: Tensor,
    image_rotary_emb: Tables = None,
) -> tuple[Tensor, Tensor]:
    video, text, size = hidden_states, encoder_hidden_states, (attn.heads, -1)
    own = stream(
        project(attn, video), size, attn.norm_q, attn.norm_k, real_rope(image_rotary_emb, video)
    )
    added = stream(project_added(attn, text), size, attn.norm_added_q, attn.norm_added_k)
    q, k, v = joint(own, added)
    del own, added
    present = F.pad(attention_mask, (q.shape[1] - attention_mask.shape[1], 0), value=True).bool()
    mask = square_mask(attn.processor, present.view(q.shape[:2]), q, k, v)
    y = attend(stock, attn, q, k, v, mask)
    del mask
    y, text_y = y[:, : -text.shape[1]], y[:, -text.shape[1] :]
    if getattr(attn, "to_out", None) is not None:
        y = project_out(attn, y)
    return y, text_y if getattr(attn, "to_add_out", None) is None else attn.to_add_out(text_y)


_COPIES = copy_of(hunyuan_video.FAMILY, stock)
FAMILY = dataclasses.replace(
    _COPIES,
    parts=[*_COPIES.parts, attention],
    dense_streams=stock.HunyuanVideo15Transformer3DModel,
    stream_readers=hunyuan_video.FAMILY.stream_readers,
)
