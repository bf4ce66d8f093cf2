"""Fingerprints of the stock code that recipes restate."""

import ast
import hashlib
import inspect
import pkgutil
import textwrap
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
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


def fingerprint(functions: Iterable[object]) -> str:
    """A hash of what the functions do, or UNREADABLE if the source of one is not to be had."""
    try:
        text = " ".join(token for function in functions for token in _source_tokens(function))
    except (AttributeError, KeyError, OSError, SyntaxError, TypeError):
        return UNREADABLE
    return hashlib.sha256(text.encode()).hexdigest()[:8]


def _place(source: ModuleType, name: str) -> tuple[object, str]:
    """The object that holds a named function, if this release has it, and its attribute."""
    module, _, path = name.rpartition(":")
    owner, _, attribute = path.rpartition(".")
    try:
        return pkgutil.resolve_name(f"{module or source.__name__}:{owner}"), attribute
    except (AttributeError, ImportError):
        return None, attribute


def _definition(owner: Any, name: str, code: object) -> object:
    """An operator that was made from a function hides it, so that is looked up in the file."""
    if not isinstance(code, OpOverloadPacket):
        return code
    statements = ast.parse(inspect.getsource(owner)).body
    return next((node for node in statements if getattr(node, "name", None) == name), code)


def fingerprint_of(source: ModuleType, names: Sequence[str]) -> str:
    places = (_place(source, name) for name in names)
    return fingerprint(_definition(own, name, getattr(own, name, None)) for own, name in places)


def watch(source: ModuleType, names: Sequence[str], reviewed: str) -> Callable[[], bool]:
    """Says whether the named code has none of the `reviewed` fingerprints, and warns once if so.

    It is cheap enough for every call, so that code replaced after `patch` is noticed too.
    """
    owners, attributes = zip(*(_place(source, name) for name in names))
    missing, alone = [None] * len(names), len(names) == 1
    checked: list[object] = []
    verdict = False

    def outdated() -> bool:
        nonlocal checked, verdict
        if alone and checked and getattr(owners[0], attributes[0], None) is checked[0]:
            return verdict
        code = list(map(getattr, owners, attributes, missing))
        if code != checked:
            known = [*map(stock_of, code)] == [*map(stock_of, checked)]
            found = fingerprint_of(source, names)
            verdict, checked = found == UNREADABLE or found not in reviewed.split(), code
            if verdict and not known:
                warnings.warn(
                    f"ditfuse leaves {names[0].partition('.')[0]} unfused: its code (fingerprint "
                    f"{found}) is not one that the recipe was checked against. A newer ditfuse may "
                    "know it.",
                    RuntimeWarning,
                    stacklevel=3,
                )
        return verdict

    return outdated
