"""Fingerprints of the stock code that recipes restate."""

import ast
import hashlib
import inspect
import pkgutil
import textwrap
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import ModuleType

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


def _place(source: ModuleType, name: str) -> tuple[object, str]:
    """The object that holds a named function, if this release has it, and its attribute."""
    module, _, path = name.rpartition(":")
    owner, _, attribute = path.rpartition(".")
    try:
        return pkgutil.resolve_name(f"{module or source.__name__}:{owner}"), attribute
    except (AttributeError, ImportError):
        return None, attribute


def watch(source: ModuleType, names: Sequence[str], reviewed: str) -> Callable[[], bool]:
    """Says whether the named code has none of the `reviewed` fingerprints, and warns once if so.

    It is cheap enough for every call, so that code replaced after `patch` is noticed too.
    """
    owners, attributes = zip(*(_place(source, name) for name in names))
    missing = [None] * len(names)
    checked: list[object] = []
    verdict = False

    def outdated() -> bool:
        nonlocal checked, verdict
        code = list(map(getattr, owners, attributes, missing))
        if code != checked:
            found = fingerprint(code)
            verdict, checked = found not in reviewed.split(), code
            if verdict:
                warnings.warn(
                    f"ditfuse leaves {names[0].partition('.')[0]} unfused: its code (fingerprint "
                    f"{found}) is not one that the recipe was checked against. A newer ditfuse may "
                    "know it.",
                    RuntimeWarning,
                    stacklevel=3,
                )
        return verdict

    return outdated
