"""A checkpoint calls a module again in the backward pass, when its step has long ended.

That call must save the tensors that the first one did. So it goes on with the first one's step,
and skips the same modules, although hooks may have come or gone.
"""

import inspect
from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from ditfuse.patching.forwards import cells_of
from ditfuse.runtime.step import Step, current_step

_calls = WeakKeyDictionary[object, dict[nn.Module, list[Step]]]()
"""For each of PyTorch's checkpoints, the steps in which its forward pass called each module."""
_remaining = WeakKeyDictionary[object, dict[nn.Module, Iterator[Step]]]()
"""Those that each of its recomputations has yet to resume."""
_last = WeakKeyDictionary[nn.Module, Step]()
"""Other libraries' checkpoints cannot be told apart."""


def _packer() -> Any:
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks and hooks[0]


def _is_backward() -> bool:
    return torch._C._current_graph_task_id() >= 0


def saves_through_hooks() -> bool:
    """As a checkpoint's forward pass and its recomputation both do, unless it is reentrant."""
    return _packer() is not None


def _frames(pack: Any) -> tuple[object, object]:
    """PyTorch's checkpoint with this hook: first for a forward pass, second for a recomputation."""
    if getattr(pack, "__module__", None) != "torch.utils.checkpoint":
        return None, None
    cells = cells_of(inspect.unwrap(pack))
    anew, again = cells.get("frame"), cells.get("target_frame_ref")
    return anew and anew.cell_contents, again and again.cell_contents()


def note_call(module: nn.Module, later: Step) -> None:
    """For each call in a step with gradients enabled."""
    if (pack := _packer()) is None:
        return
    if frame := _frames(pack)[0]:
        steps = _calls.setdefault(frame, {}).setdefault(module, [])
        if not steps or steps[-1] is not later:
            steps.append(later)
    elif not _is_backward():  # A reentrant checkpoint's call there must always be a new step.
        _last[module] = later


def earlier_step(module: nn.Module, step: Step) -> Step | None:
    """For a call with gradients enabled: the step to resume, if it is a recomputation."""
    if (pack := _packer()) is None:
        return None
    anew, again = _frames(pack)
    if again:
        if not (steps := _calls.get(again, {}).get(module)):
            return Step(step.backend, fusing=False, has_ended=True)  # It was not patched then.
        return next(_remaining.setdefault(pack, {}).setdefault(module, iter(steps)), steps[-1])
    if anew or step.fusing is not None:
        return None
    if _is_backward():
        return _last.get(module)
    _last.pop(module, None)
    return None


def is_recomputation() -> bool:
    """Then `as_before` needs no look at the present hooks."""
    step = current_step()
    return step.has_ended and step.hooked is not None


def as_before(subject: object, is_hooked: bool) -> bool:
    """With gradients enabled: whether a hook is in the way, or for a recomputation if one was."""
    step = None if is_dynamo_compiling() else current_step()
    if step is None or step.hooked is None:
        return is_hooked
    if is_hooked and not step.has_ended:
        step.hooked.add(subject)
    return subject in step.hooked if step.has_ended else is_hooked
