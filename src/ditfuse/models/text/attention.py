"""The call of whichever attention function a model of transformers is set to use."""

from typing import Any

from torch import Tensor

from ditfuse.patching.record import real


def by_interface(stock: Any, attn: Any) -> Any:
    """It must be given the real module, since it may be a user's."""
    name = attn.config._attn_implementation
    return stock.ALL_ATTENTION_FUNCTIONS.get_interface(name, stock.eager_attention_forward)


def attended(
    stock: Any, attn: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]
) -> tuple[Tensor, Tensor | None]:
    """`[B, S, H * d]` from `[B, H, S, d]`, and the attention's weights if it gives them."""
    y, weights = by_interface(stock, attn)(real(attn), q, k, v, mask, **options)
    return y.reshape(q.shape[0], q.shape[2], -1).contiguous(), weights
