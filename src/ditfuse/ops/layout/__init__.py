"""The ops of the layout template, which move elements of any dtype without changing a bit."""

from ditfuse.ops.layout.copies import heads_to_tokens, strided_copy, tokens_to_heads
from ditfuse.ops.layout.scatter import slice_scatter
from ditfuse.ops.layout.triangle import tril

__all__ = ["heads_to_tokens", "slice_scatter", "strided_copy", "tokens_to_heads", "tril"]
