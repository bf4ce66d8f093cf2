"""LongCat-Image, Ovis and Bria Fibo, whose blocks are FLUX.1's but for a few lines."""

import functools
import sys
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from ditfuse.models.denoisers import flux
from ditfuse.models.parts import shared
from ditfuse.models.parts.attention import PROJECTIONS, Tables
from ditfuse.models.parts.blocks import gated, joined, per_sample
from ditfuse.models.parts.mlp import beside, swiglu_of_halves
from ditfuse.patching.arguments import PerSample, Tokens
from ditfuse.patching.family import Family
from ditfuse.patching.forwards import Method
from ditfuse.patching.recipe import Declined, Recipe
from ditfuse.patching.skipping import may_skip

_GELU = ["torch.nn:GELU.forward"]
_BRIA = "diffusers.models.transformers.transformer_bria"


def ovis_single_block(
    block: Any,
    hidden_states: Tokens,
    encoder_hidden_states: Tokens,
    temb: PerSample,
    image_rotary_emb: Tables = None,
    joint_attention_kwargs: dict[str, Any] | None = None,
) -> tuple[Tensor, Tensor] | Declined:
    if not may_skip(block.act_mlp, nn.SiLU):
        return Declined("its activation has a hook, or was replaced")
    text, x = encoder_hidden_states.shape[1], joined(encoder_hidden_states, hidden_states)
    y, gate = block.norm(x, emb=temb)
    hidden = block.proj_mlp(y)
    y = block.attn(
        hidden_states=y, image_rotary_emb=image_rotary_emb, **joint_attention_kwargs or {}
    )
    y = beside(y, swiglu_of_halves, hidden, True)
    del hidden
    x = gated(x, block.proj_out(y), *per_sample(gate), clip=True)
    return x[:, :text], x[:, text:]


def fibo_single_block(
    block: Any,
    hidden_states: Tokens,
    temb: PerSample,
    image_rotary_emb: Tables = None,
    joint_attention_kwargs: dict[str, Any] | None = None,
) -> Tensor:
    options = {"image_rotary_emb": image_rotary_emb, **(joint_attention_kwargs or {})}
    return flux.one_stream(block, hidden_states, temb, options)


_SINGLE_BLOCKS: dict[str, tuple[Method, list[str], str]] = {
    "LongCatImage": (flux.single_block.fused, _GELU, "544314d1"),
    "OvisImage": (ovis_single_block, [], "fddef0bb"),
    "BriaFibo": (fibo_single_block, _GELU, "ae250cdc"),
}


def family(stock: ModuleType, prefix: str) -> Family:
    single_block, restated, reviewed = _SINGLE_BLOCKS[prefix]
    is_fibo = prefix == "BriaFibo"
    blocks = [
        Recipe(stock, f"{prefix}TransformerBlock", reviewed="a17b0c56")(flux.double_block.fused),
        Recipe(stock, f"{prefix}SingleTransformerBlock", restates=restated, reviewed=reviewed)(
            single_block
        ),
    ]
    attention = functools.partial(flux.attention_in, stock, True, is_fibo)
    parts = [
        Recipe(
            stock,
            f"{prefix}Attention",
            processors=[f"{prefix}AttnProcessor"],
            restates=["apply_rotary_emb", *PROJECTIONS],
            reviewed="e1cec7d7 e4f0c37f" if is_fibo else "a17b93f2 665cdb62",
        )(attention),
        *flux.FAMILY.parts[1:],
        shared.swiglu_layer,
    ]
    if is_fibo:  # Its single blocks have diffusers' own attention, with the first Bria's processor.
        parts.append(
            Recipe(
                stock,
                "Attention",
                processors=["BriaAttnProcessor"],
                restates=[f"{_BRIA}:{name}" for name in ("apply_rotary_emb", *PROJECTIONS)],
                reviewed="713bc269 f896f9fd",
            )(functools.partial(flux.attention_in, sys.modules[_BRIA], True, False))
        )
    tables = f"{prefix}{'EmbedND' if is_fibo else 'PosEmbed'}"
    positions = Recipe(stock, tables, restates=["get_1d_rotary_pos_embed"], reviewed="9470ca20")
    return Family(blocks, parts, [positions(flux.positions.fused), shared.ada_norm_continuous])
