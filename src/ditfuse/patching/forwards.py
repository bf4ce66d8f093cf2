"""Puts a function of ours in the place of a class's method, and takes it out again.

The method is replaced on the class, because only a class's method learns which module it is called
on. One stored on a module would run that module's weights in a shallow copy too, and would keep
them alive through a reference cycle. Our function runs the stock one for any module without MARK,
so unpatched models are not affected. PyTorch's own classes are never touched.
"""

import functools
from collections.abc import Callable, Collection, Iterable, Iterator
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import nn

Method = Callable[..., Any]
Wrap = Callable[[type, Method, str], Method]
"""Makes our function from a class, its stock method and that method's name."""

MARK = "_ditfuse_state"
"""The attribute of a patched module that holds its `Patch`. Stored pickles use this name."""
GRAPHS = "_ditfuse_graphs"
"""That which holds a model's `Graphs`, if it was patched with `graphs=True`. They use it too."""

_stock_of: dict[Method, Method] = {}
_intercepted: set[tuple[type, str]] = set()


def stock_of(function: Any) -> Any:
    """The method that a function of ours stands in for, or else the function itself."""
    return _stock_of.get(function, function) if type(function) is FunctionType else function


def is_ours(function: Any) -> bool:
    return stock_of(function) is not function


def cells_of(function: FunctionType) -> dict[str, CellType]:
    """Its closure, by the names of the variables."""
    return dict(zip(function.__code__.co_freevars, function.__closure__ or ()))


@functools.cache  # Hooks keep the function that they found, so it must not change between patches.
def _ours(wrap: Wrap, cls: type, stock: Method, name: str) -> Method:
    function = functools.wraps(stock)(wrap(cls, stock, name))
    # torch.compile keeps its graphs for each code object, so each class needs one of its own.
    function.__code__ = function.__code__.replace(co_name=f"{cls.__name__}_{name}")  # type: ignore[attr-defined]
    _stock_of[function] = stock
    return function


def _replace(cls: type, name: str, new: Method) -> None:
    """A layer of transformers checkpoints only if its class's forward is the one in its closure."""
    old = getattr(cls, name)
    setattr(cls, name, new)
    stock = stock_of(new)
    if type(stock) is FunctionType:
        cell = cells_of(stock).get(stock.__code__.co_name)
        if cell and cell.cell_contents is old:
            cell.cell_contents = new


def intercept(cls: type, name: str, wrap: Wrap) -> None:
    """Replaces a method, unless it is ours already or is no plain function."""
    current = getattr(cls, name, None)
    if type(current) is FunctionType and current not in _stock_of:
        _replace(cls, name, _ours(wrap, cls, current, name))
        _intercepted.add((cls, name))


def restore_all_but(kept: Collection[type]) -> None:
    for cls, name in [(cls, name) for cls, name in _intercepted if cls not in kept]:
        _replace(cls, name, stock_of(getattr(cls, name)))
        _intercepted.discard((cls, name))


def _references(module: nn.Module) -> Iterable[object]:
    """Where each of diffusers' hooks keeps its own methods, and the forward that it wraps."""
    return getattr(vars(module).get("_diffusers_hook"), "_fn_refs", ())


def slots(module: nn.Module) -> Iterator[tuple[object, str]]:
    """The places that may hold a module's innermost forward."""
    yield module, "forward"
    yield module, "_old_forward"
    for reference in _references(module):
        yield reference, "forward"
        yield reference, "original_forward"


def is_class_forward(forward: object, module: nn.Module) -> bool:
    """Whether it is the class's forward, ours or stock, bound to `module`."""
    return (
        type(forward) is MethodType
        and forward.__self__ is module
        and stock_of(forward.__func__) is stock_of(type(module).forward)
    )


def _prepared_forward(module: nn.Module) -> CellType | None:
    """Where `accelerator.prepare` keeps the class's forward, if that is all that it has wrapped."""
    converter = getattr(vars(module).get("forward"), "__wrapped__", None)
    wrapper = getattr(converter, "model_forward", None)
    if type(wrapper) is not FunctionType or wrapper.__code__.co_name != "decorate_autocast":
        return None
    cell = cells_of(wrapper).get("func")
    return cell if cell and stock_of(cell.cell_contents) is stock_of(type(module).forward) else None


def rebind(module: nn.Module) -> None:
    """Gives a module's hooks the present methods of their classes, in place of earlier ones."""
    if "forward" not in vars(module):
        return
    if cell := _prepared_forward(module):
        cell.cell_contents = type(module).forward
    for holder, name in slots(module):
        if is_class_forward(getattr(holder, name, None), module):
            setattr(holder, name, MethodType(type(module).forward, module))
    for reference in _references(module):
        for name in ("pre_forward", "post_forward"):
            method = getattr(reference, name, None)
            if type(method) is MethodType:
                present = getattr(type(method.__self__), name, None)
                if present and stock_of(present) is stock_of(method.__func__):
                    setattr(reference, name, MethodType(present, method.__self__))


def reaches_ours(module: nn.Module) -> bool:
    """Whether calling `module` is known to arrive at our function."""
    if cell := _prepared_forward(module):
        return is_ours(cell.cell_contents)
    found = (getattr(holder, name, None) for holder, name in slots(module))
    return any(is_class_forward(f, module) and f.__func__ in _stock_of for f in found)  # type: ignore[union-attr]
