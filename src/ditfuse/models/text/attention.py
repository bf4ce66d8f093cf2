"""The call of whichever attention function a model of transformers is set to use."""

from typing import Any

from torch import Tensor

from ditfuse.patching.record import real


def attended(
    stock: Any, attn: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]
) -> tuple[Tensor, Tensor | None]:
    """`[B, S, H * d]` from `[B, H, S, d]`, and the attention's weights if it gives them."""
    attend = stock.ALL_ATTENTION_FUNCTIONS.get_interface(
        attn.config._attn_implementation, stock.eager_attention_forward
    )
    y, weights = attend(real(attn), q, k, v, mask, **options)
    return y.reshape(q.shape[0], q.shape[2], -1).contiguous(), weights
