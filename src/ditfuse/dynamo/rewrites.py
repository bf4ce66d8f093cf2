"""Keeps Dynamo from rewriting the user's arithmetic, so that its graph can stand for their Python.

It takes `addcmul_`, `addcdiv` and `add_` with a factor apart, into steps that round elsewhere. A
backend only hears of a frame once it is traced, so we have it traced again without those rules.
"""

import contextlib

import torch
from torch import fx
from torch._dynamo.callback import callback_handler
from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import TorchInGraphFunctionVariable
from torch._guards import CompileContext

_WHAT_THEY_LEAVE = ("add_", "fma", "_foreach")
_suspended: list[contextlib.ExitStack] = []


def _may_be_rewritten(node: fx.Node) -> bool:
    name = getattr(node.target, "__name__", str(node.target))
    return node.op != "placeholder" and (
        node.target is torch.mul or any(part in name for part in _WHAT_THEY_LEAVE)
    )


def _resume(*_: object) -> None:
    while _suspended:
        _suspended.pop().close()


def trace_again_if_rewritten(graph: fx.Graph) -> None:
    """Dynamo compiles one frame at a time, and has its rules back at the end of this one."""
    if _suspended or not CompileContext.try_get() or not any(map(_may_be_rewritten, graph.nodes)):
        return
    if _resume not in callback_handler.end_callbacks:
        callback_handler.register_end_callback(_resume)
    _suspended.append(stack := contextlib.ExitStack())
    stack.enter_context(torch._dynamo.config.patch(enable_dynamo_decompositions=False))
    handlers = TorchInGraphFunctionVariable._get_handlers()
    for function in handlers.keys() & {torch.addcdiv, torch._foreach_lerp_}:  # They ignore that.
        stack.callback(handlers.__setitem__, function, handlers.pop(function))
    InstructionTranslator.current_tx().speculation_log.clear()  # The next trace takes another way.
    raise TensorifyScalarRestartAnalysis  # Of a backend's errors, only this one starts over.
