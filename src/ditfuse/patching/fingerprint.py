"""Fingerprints of the stock code that recipes restate."""

import ast
import functools
import hashlib
import inspect
import sys
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from types import ModuleType
from typing import Any

from torch import nn
from torch._ops import OpOverloadPacket

from ditfuse.patching.forwards import stock_of

UNREADABLE = "unreadable"
_NOT_BEHAVIOUR = {"annotation", "returns", "type_comment", "ctx", "kind"}


def _tokens(node: object) -> Iterator[str]:
    """The syntax tree without docstrings and annotations, the same on every version of Python."""
    if isinstance(node, ast.Constant):
        yield repr(node.value)
    elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
        return
    elif isinstance(node, ast.AST):
        yield type(node).__name__
        for name, child in ast.iter_fields(node):
            if name not in _NOT_BEHAVIOUR and child is not None and child != []:
                yield from (name, *_tokens(child), ";")
    elif isinstance(node, list):
        for item in node:
            yield from _tokens(item)
    else:
        yield str(node)


def _source_tokens(function: Any) -> Iterator[str]:
    """A decorated function's code is its decorators' and its own."""
    if function is None:
        yield "absent"
    if isinstance(function, nn.Module):  # The kernels package turns functions into modules.
        function = inspect.getclosurevars(type(function).forward).nonlocals["func"]
    if isinstance(function, ast.AST):
        yield from _tokens(function)
        return
    while function is not None:
        function = stock_of(function)
        # By its code object, so that a wrapper does not pass for what it wraps.
        yield from _tokens(ast.parse(textwrap.dedent(inspect.getsource(function.__code__))))
        function = getattr(function, "__wrapped__", None)


@functools.lru_cache(4096)
def tokens_of(function: Any) -> tuple[str, ...] | None:
    """What a function does, or None if its source is not to be had."""
    try:
        return tuple(_source_tokens(function))
    except (AttributeError, KeyError, OSError, SyntaxError, TypeError):
        return None


def fingerprint(functions: Iterable[object]) -> str:
    """A hash of what the functions do, or UNREADABLE."""
    texts: list[Any] = [*map(tokens_of, functions)]
    if None in texts:
        return UNREADABLE
    return hashlib.sha256(" ".join(map(" ".join, texts)).encode()).hexdigest()[:8]


def place(source: ModuleType, name: str) -> tuple[Any, str]:
    """The object that holds a named function, if this release has it, and its attribute."""
    module, _, path = name.rpartition(":")
    owner, _, attribute = path.rpartition(".")
    home = sys.modules.get(module) if module else source  # The source has imported what it runs.
    return (getattr(home, owner, None) if owner else home), attribute


def named(source: ModuleType, name: str) -> object:
    """An operator that was made from a function hides it, so that is looked up in the file."""
    owner, attribute = place(source, name)
    code = getattr(owner, attribute, None)
    if not isinstance(code, OpOverloadPacket):
        return code
    statements = ast.parse(inspect.getsource(owner)).body
    return next((node for node in statements if getattr(node, "name", None) == attribute), code)


def fingerprint_of(source: ModuleType, names: Sequence[str]) -> str:
    return fingerprint(named(source, name) for name in names)
