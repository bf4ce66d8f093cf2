"""The Python code that a step runs. A replay skips all of it, so it must be a known library's."""

import gc
import sys
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FrameType, ModuleType
from typing import Any, NamedTuple

LIBRARIES = ("diffusers", "transformers", "peft", "torchao")
"""Their tables and objects can choose what a step does, so those are watched too."""

_WATCHED = (*LIBRARIES, "torch", "ditfuse", "accelerate", "kernels", "einops")
_HELPERS = {"", "triton", "numpy", "huggingface_hub", "packaging", "typing_extensions"}
_HELPERS |= sys.stdlib_module_names - {"random", "unittest"}
_GENERATED_OR_ATTENTION = ("namedtuple_", "flash_attn", "sage", "xformers", "aiter")
_ASIDES = ("importlib", "logging", "warnings")  # They call hooks that have no say in a result.


class Function(NamedTuple):
    code: CodeType
    space: dict[str, Any]
    """Its globals."""

    @property
    def package(self) -> str:
        return _package(self.space)

    @property
    def is_watched(self) -> bool:
        return self.package in _WATCHED

    @property
    def is_known(self) -> bool:
        package = self.package
        return self.is_watched or package in _HELPERS or package.startswith(_GENERATED_OR_ATTENTION)

    def __str__(self) -> str:
        return f"{self.space.get('__name__')}.{self.code.co_name}"


def _package(space: dict[str, Any]) -> str:
    return str(space.get("__name__", "")).partition(".")[0]


def lookups(functions: Iterable[Function]) -> Iterator[tuple[dict[str, Any], str]]:
    """Each name that they may look up: in their own files, or in one that they reach by dots."""
    watched = [function for function in functions if function.is_watched]
    names = {name for code, _ in watched for name in (code.co_name, *code.co_names)}
    spaces = [*{id(space): space for _, space in watched}.values()]
    for space in spaces:
        for name in space.keys() & names:
            yield space, name
            inner = vars(space[name]) if isinstance(space[name], ModuleType) else space
            if _package(inner) in _WATCHED and not any(known is inner for known in spaces):
                spaces.append(inner)


def traced(work: Callable[[], Any]) -> tuple[Any, dict[int, Function]]:
    """The result of the work, and each function that it has run in this thread."""
    ran, base, collects = dict[int, Function](), sys._getframe(), gc.isenabled()

    def is_aside(frame: FrameType | None) -> bool:
        while frame is not None and frame is not base:
            if _package(frame.f_globals) in _ASIDES:
                return True
            frame = frame.f_back
        return False

    def note(frame: FrameType, event: str, _: object) -> None:
        if event == "call" and id(frame.f_code) not in ran and not is_aside(frame):
            ran[id(frame.f_code)] = Function(frame.f_code, frame.f_globals)

    gc.disable()  # A collection would run finalisers that are no part of the work.
    sys.setprofile(note)
    try:
        return work(), ran
    finally:
        sys.setprofile(None)
        base = None  # type: ignore[assignment]  # Else this frame would refer to itself.
        if collects:
            gc.enable()
