"""A step: one call of a patched model, or of a patched block from outside its model.

It decides once whether anything can be fused. If not, every module runs its stock forward.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from types import CellType, FunctionType
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from ditfuse.patching import autocast, checkpoint
from ditfuse.patching.forwards import GRAPHS, MARK, Method
from ditfuse.patching.recomputation import earlier_step, note_call
from ditfuse.patching.skipping import replaced_function, runs_unknown_code
from ditfuse.runtime import choice, settings
from ditfuse.runtime.backlog import compiling_side_by_side
from ditfuse.runtime.gradients import NEEDED
from ditfuse.runtime.step import Step, current_step, note_fallback, resumed, within
from ditfuse.runtime.tally import Tally

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]

DISABLED = "DITFUSE_DISABLE is set"


def tensors_in(*values: Iterable[object]) -> Iterator[Tensor]:
    for value in chain(*values):
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, (list, tuple, dict)):
            yield from tensors_in(value.values() if isinstance(value, dict) else value)


def devices_of(args: Arguments, kwargs: Keywords) -> list[torch.device]:
    return [tensor.device for tensor in tensors_in(args, kwargs.values())]


def device_obstacle(*devices: torch.device) -> str | None:
    """Why "auto" has no kernel for any of these devices. The other backends always run recipes."""
    if current_step().backend != "auto":
        return None
    obstacles = [choice.obstacle(device, "auto") for device in dict.fromkeys(devices)]
    return obstacles[0] if obstacles and all(obstacles) else None


def mode_obstacle() -> str | None:
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return "a torch.func transform or forward-mode differentiation is on"
    return autocast.obstacle() if torch._C._is_any_autocast_enabled() else None


def gradient_obstacle(module: object, args: Arguments, kwargs: Keywords) -> str | None:
    """For when gradients are enabled: why some may be needed, unless the module is frozen."""
    if any(tensor.requires_grad for tensor in tensors_in(args, kwargs.values())):
        return NEEDED
    if not isinstance(module, nn.Module):
        return None
    if any(parameter.requires_grad for parameter in module.parameters()):
        return NEEDED
    if any(runs_unknown_code(inner) for inner in module.modules()):
        return "gradients are enabled, and a hook or unknown module may start them"
    return None


def run(
    patch: Any, method: Method, module: nn.Module, args: Arguments, kwargs: Keywords, whole: bool
) -> Any:
    """Calls `method` as one step: of a `whole` model, or else of a block on its own."""
    outer, may_repeat = current_step(), whole and torch.is_grad_enabled()
    if may_repeat and (earlier := earlier_step(module, outer)):
        return resumed(earlier._replace(memo={}), method, module, *args, **kwargs)
    devices, gradients = devices_of(args, kwargs), None
    trains = patch.trains
    reason = DISABLED if choice.is_disabled() else device_obstacle(*devices) or mode_obstacle()
    reason = reason or replaced_function()
    if torch.is_grad_enabled() and not reason:
        gradients = gradient_obstacle(module, args, kwargs)
        reason = None if trains else gradients
    model = module if whole else patch.model()
    graphs = _graphs_of(model) if model is not None and outer.fusing is None else None
    if graphs and gradients and not reason:
        graphs.refuse(gradients)
        graphs = None

    def step(args: Arguments, kwargs: Keywords) -> Any:
        memo = dict(current_step().memo or {}) if graphs else {}  # A graph's may hold its scalings.
        with within(memo=memo), compiling_side_by_side() if whole else contextlib.nullcontext():
            return method(module, *args, **kwargs)

    tally, totals = Tally(), (patch.tally, *filter(None, [outer.watching]))
    lasting = {
        "exact": patch.exact,
        "totals": totals,
        "fusing": not reason,
        "frozen": torch.is_grad_enabled() and not (gradients or reason),
        "trains": trains,
        "hooked": WeakSet[object]() if gradients else None,
        "replayable": outer.replayable,
    }
    later = Step(outer.backend, tally=patch.tally, has_ended=True, divert=outer.divert, **lasting)
    if may_repeat:
        note_call(module, later)
    now = {
        "tally": tally,
        "operators": settings.operators(),
        "has_ended": False,
        "later": later,
        "graphs": None,
    }
    try:
        with within(**lasting, **now):
            if reason:
                note_fallback(f"{type(module).__name__}: {reason}")
                if whole and reason != DISABLED:
                    _warn_once(patch, module, reason)
                return method(module, *args, **kwargs)
            if whole:
                patch.refresh(module)
                if gradients and (outline := patch.outline):
                    checkpoint.take_over(outline.parents())
            if graphs is None or (patch.decodes and not getattr(model, "use_tiling", False)):
                result = step(args, kwargs)
            elif whole and not patch.decodes:
                result = graphs.run_step(module, step, devices, trains, args, kwargs)
            else:
                result = graphs.run_in_blocks(model, step, args, kwargs)
    finally:
        for total in totals:
            total.add(tally)
    if whole and tally.reasons and not tally.fused:
        _warn_once(patch, module, tally.reasons.most_common(1)[0][0])
    return result


def _graphs_of(model: nn.Module) -> Any:
    graphs = model.__dict__.get(GRAPHS)
    if graphs and not graphs.serves(model):
        graphs = model.__dict__[GRAPHS] = type(graphs)(graphs.most, graphs.frozen)
    return graphs


def _warn_once(patch: Any, model: nn.Module, reason: str) -> None:
    if not patch.warned and current_step().backend == "auto":
        patch.warned = True
        message = f"ditfuse fused nothing in a step of {type(model).__name__}: {reason}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def _beneath_the_lora_scale(stock: Any, wrap: Callable[[Method], Method]) -> Method:
    """diffusers scales a model's LoRAs around its forward. No replay may skip that."""
    if not stock.__code__.co_filename.endswith("peft_utils.py"):
        return wrap(stock)
    cells = (
        CellType(wrap(cell.cell_contents)) if cell.cell_contents is stock.__wrapped__ else cell
        for cell in stock.__closure__
    )
    return FunctionType(stock.__code__, stock.__globals__, closure=tuple(cells))


def entry(cls: type, stock: Method, name: str) -> Method:
    """A model's entry method. It keeps the count going while blocks run compiled."""

    def as_a_step(method: Method) -> Method:
        return lambda self, /, *args, **kwargs: run(
            vars(self)[MARK], method, self, args, kwargs, True
        )

    stepping = _beneath_the_lora_scale(stock, as_a_step)

    def step(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if MARK not in self.__dict__ or torch.compiler.is_compiling():
            return stock(self, *args, **kwargs)
        return stepping(self, *args, **kwargs)

    return step
