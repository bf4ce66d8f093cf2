"""HunyuanVideo 1.5: HunyuanVideo's double block, with a mask over both queries and keys."""

from typing import Any

import torch.nn.functional as F
from diffusers.models.transformers import transformer_hunyuan_video15 as stock
from torch import Tensor

from ditfuse.models import hunyuan_video, shared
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
from ditfuse.patching.arguments import Tokens
from ditfuse.patching.recipe import Recipe
from ditfuse.patching.search import Family

block = Recipe(stock, "HunyuanVideo15TransformerBlock", reviewed="a64fb488")(
    hunyuan_video.double_block.fused
)
tokens = Recipe(stock, "HunyuanVideo15PatchEmbed", reviewed="c4a130f3")(hunyuan_video.tokens.fused)


@Recipe(
    stock,
    "Attention",
    processors=["HunyuanVideo15AttnProcessor2_0"],
    restates=["diffusers.models.embeddings:apply_rotary_emb"],
    reviewed="60ddde14",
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
    present = present.view(q.shape[0], 1, 1, q.shape[1])
    y = attend(stock, attn, q, k, v, present & present.mT)
    y, text_y = y[:, : -text.shape[1]], y[:, -text.shape[1] :]
    if getattr(attn, "to_out", None) is not None:
        y = project_out(attn, y)
    return y, text_y if getattr(attn, "to_add_out", None) is None else attn.to_add_out(text_y)


FAMILY = Family(
    stock.HunyuanVideo15Transformer3DModel,
    blocks=[block, tokens, shared.ada_norm_continuous],
    parts=[attention, shared.ada_norm_zero, *shared.MLP, *shared.NORMS],
    dense_streams=True,
)
