"""A checkpoint calls a module again in the backward pass, when its step has long ended.

That call must save the tensors that the first one did, so it goes on with the first one's step.
"""

import weakref

import torch
from torch import nn

from ditfuse.runtime.step import Step, afterwards

_last = weakref.WeakKeyDictionary[nn.Module, Step]()


def earlier_step(module: nn.Module, step: Step) -> Step | None:
    """For each call with gradients enabled: the step to resume, if it is a recomputation."""
    if step.fusing is not None:
        _last[module] = afterwards(step)
    elif torch._C._current_graph_task_id() < 0:
        _last.pop(module, None)
    else:
        return _last.get(module)
    return None
