"""A checkpoint calls a module again in the backward pass, when its step has long ended.

That call must save the tensors that the first one did. So it goes on with the first one's step,
and skips the same modules, although hooks may have come or gone.
"""

import weakref

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from ditfuse.runtime.step import Step, current_step

_last = weakref.WeakKeyDictionary[nn.Module, Step]()


def saves_through_hooks() -> bool:
    """As a checkpoint's forward pass and its recomputation both do, unless it is reentrant."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def earlier_step(module: nn.Module, step: Step) -> Step | None:
    """For each call with gradients enabled: the step to resume, if it is a recomputation."""
    if step.has_ended:
        return None
    if step.fusing is not None:
        _last[module] = step.later
    elif torch._C._current_graph_task_id() >= 0 and saves_through_hooks():
        return _last.get(module)
    else:
        _last.pop(module, None)
    return None


def as_before(subject: object, is_hooked: bool) -> bool:
    """With gradients enabled: whether a hook is in the way, or for a recomputation if one was."""
    step = None if is_dynamo_compiling() else current_step()
    if step is None or step.hooked is None:
        return is_hooked
    if is_hooked and not step.has_ended:
        step.hooked.add(subject)
    return subject in step.hooked if step.has_ended else is_hooked
