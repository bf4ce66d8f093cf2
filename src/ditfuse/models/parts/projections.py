"""Lets an attention's projections share work on their input, such as its quantisation."""

import contextlib
import re
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ditfuse.patching.skipping import may_skip
from ditfuse.runtime.memo import noted, noting

Work = TypeVar("Work")

_PROJECTIONS = re.compile("to_(q|k|v|qkv|kv|gate|added_qkv)$|add_[qkv]_proj$")
_NOTHING = contextlib.nullcontext()


def sharing_inputs(attn: nn.Module) -> contextlib.AbstractContextManager[None]:
    """For a stretch of code that only calls its projections. No hook may change their input."""
    first = attn._modules.get("to_k")
    if first is None or type(first._parameters.get("weight")).__name__ != "Float8Tensor":
        return _NOTHING
    linears: Any = (module for name, module in attn._modules.items() if _PROJECTIONS.match(name))
    plain = not torch.compiler.is_compiling() and all(may_skip(m, nn.Linear) for m in linears)
    return noting(sharing_inputs, {}) if plain and noted(sharing_inputs) is None else _NOTHING


def once_for_each_input(work: Callable[..., Work], x: Tensor, *options: object) -> Work:
    """`work(x, *options)`, which is repeated only outside of `sharing_inputs`."""
    done = noted(sharing_inputs)
    if done is None:
        return work(x, *options)
    key = work, id(x), options
    if key not in done:
        done[key] = x, work(x, *options)  # x stays alive, so that no other tensor gets its id.
    return done[key][1]
