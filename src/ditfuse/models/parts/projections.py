"""Lets an attention's projections share work on their input, such as its quantisation."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ditfuse.patching.skipping import may_skip

Work = TypeVar("Work")

_PROJECTIONS = frozenset(
    {
        "to_q",
        "to_k",
        "to_v",
        "to_qkv",
        "to_kv",
        "add_q_proj",
        "add_k_proj",
        "add_v_proj",
        "to_added_qkv",
        "to_gate",
    }
)
_NOTHING = contextlib.nullcontext()
_done: ContextVar[dict[object, Any] | None] = ContextVar("ditfuse_shared_inputs", default=None)


def sharing_inputs(attn: nn.Module) -> contextlib.AbstractContextManager[None]:
    """For a stretch of code that only calls its projections. No hook may change their input."""
    first = attn._modules.get("to_k")
    if first is None or type(first._parameters.get("weight")).__name__ != "Float8Tensor":
        return _NOTHING
    linears: Any = (module for name, module in attn._modules.items() if name in _PROJECTIONS)
    plain = not torch.compiler.is_compiling() and all(may_skip(m, nn.Linear) for m in linears)
    return _sharing() if plain else _NOTHING


@contextlib.contextmanager
def _sharing() -> Iterator[None]:
    outer = _done.get()
    token = _done.set({} if outer is None else outer)
    try:
        yield
    finally:
        _done.reset(token)


def once_for_each_input(work: Callable[..., Work], x: Tensor, *options: object) -> Work:
    """`work(x, *options)`, which is repeated only outside of `sharing_inputs`."""
    done = _done.get()
    if done is None:
        return work(x, *options)
    key = work, id(x), options
    if key not in done:
        done[key] = x, work(x, *options)  # x stays alive, so that no other tensor gets its id.
    return done[key][1]
