"""Fingerprints of the stock code that recipes restate."""

import ast
import hashlib
import inspect
import textwrap
from collections.abc import Iterable, Iterator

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


def _source_tokens(function: object) -> Iterator[str]:
    try:
        # By its code object, so that a wrapper does not pass for what it wraps.
        source = inspect.getsource(function.__code__)  # type: ignore[attr-defined]
        return _tokens(ast.parse(textwrap.dedent(source)))
    except (AttributeError, OSError, SyntaxError):
        return iter(["unreadable"])


def fingerprint(functions: Iterable[object]) -> str:
    text = " ".join(token for function in functions for token in _source_tokens(function))
    return hashlib.sha256(text.encode()).hexdigest()[:8]
