"""UMT5, the text encoder of Wan. Unlike in T5, each layer has a position bias of its own."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.models.umt5 import modeling_umt5 as stock

from ditfuse.models.text.t5 import family
from ditfuse.patching.recipe import Declined, Recipe
from ditfuse.patching.skipping import is_altered
from ditfuse.runtime.memo import reused


class _Bucketing(NamedTuple):
    """All that stock reads of the module when it sorts distances into buckets."""

    relative_attention_num_buckets: int
    relative_attention_max_distance: int
    is_decoder: bool


def _buckets(rule: Any, queries: int, keys: int, first: int, device: torch.device) -> Tensor:
    """One for each distance, starting with that from the last query to the first key."""
    distances = torch.arange(1 - first - queries, keys - first, device=device)
    return stock.UMT5Attention._relative_position_bucket(rule, distances)


@Recipe(
    stock,
    "UMT5Attention",
    method="compute_bias",
    restates=["UMT5Attention._relative_position_bucket"],
    reviewed="29ac9fc8",
)
def position_bias(
    attn: Any, query_length: int, key_length: int, device: Any = None, past_seen_tokens: Any = 0
) -> Tensor | Declined:
    """The layers share their buckets, which stock works out again in each."""
    table = attn.relative_attention_bias
    is_usual = query_length and key_length and not isinstance(past_seen_tokens, Tensor)
    if device is None or not is_usual or is_altered(table):
        return Declined("")
    rule = _Bucketing(*(getattr(attn, name) for name in _Bucketing._fields))
    buckets = reused(_buckets, (), rule, query_length, key_length, past_seen_tokens, device)
    return table(buckets.unfold(0, key_length, 1).flip(0)).permute(2, 0, 1).unsqueeze(0)


FAMILY = family(stock, "UMT5", [position_bias])
