"""Gets the weights of a layer that diffusers or accelerate offloads, without calling the layer.

Such hooks only move weights. So they run as they would around a call, and the weights that they put
on the device are kept for as long as a kernel needs them.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ditfuse.patching.forwards import is_class_forward
from ditfuse.patching.skipping import has_torch_hooks
from ditfuse.runtime.step import may_need_gradients

_OF_DIFFUSERS = "diffusers.hooks.group_offloading"
_MOVERS = {
    (_OF_DIFFUSERS, "GroupOffloadingHook"),
    (_OF_DIFFUSERS, "LayerExecutionTrackerHook"),
    ("accelerate.hooks", "AlignDevicesHook"),
}
_WRAPPERS = ("HookRegistry.register_hook.", "add_hook_to_module.")
_HOOKS_OWN = ("forward", "_old_forward", "_hf_hook", "_diffusers_hook")


def _movers(module: nn.Module) -> list[Any]:
    """Its hooks from the inside out, if they do nothing but move its weights."""
    own = vars(module)
    registry, hook = own.get("_diffusers_hook"), own.get("_hf_hook")
    if registry is not None and hook is None:
        hooks = [registry.hooks[name] for name in registry._hook_order]
        forwards = [*(reference.forward for reference in registry._fn_refs), own.get("forward")]
    else:
        hooks, forwards = [hook], [own.get("_old_forward"), own.get("forward")]
    innermost, *wrappers = forwards
    names = (getattr(getattr(own, "func", None), "__qualname__", "") for own in wrappers)
    only_move = (
        all((type(hook).__module__, type(hook).__name__) in _MOVERS for hook in hooks)
        and not getattr(hook, "io_same_device", False)
        and is_class_forward(innermost, module)
        and all(name.startswith(_WRAPPERS) for name in names)
    )
    return hooks if only_move else []


def _kept(tensor: Tensor | None) -> Tensor | None:
    if tensor is not None and tensor.is_cuda:  # It may have been allocated for another stream.
        tensor.record_stream(torch.cuda.current_stream(tensor.device))
    return None if tensor is None else tensor.detach()


def borrowed(module: Any, device: torch.device) -> Any:
    """A copy of the layer with no hook and with its weights on `device`, or else the layer."""
    if "forward" not in module.__dict__ or module._modules or torch.compiler.is_compiling():
        return module
    if may_need_gradients():  # The copy's weights would get none.
        return module
    if has_torch_hooks(module) or module._compiled_call_impl or not (hooks := _movers(module)):
        return module
    for hook in reversed(hooks):
        hook.pre_forward(module)
    state = {name: value for name, value in vars(module).items() if name not in _HOOKS_OWN}
    for kind in ("_parameters", "_buffers"):
        state[kind] = {name: _kept(tensor) for name, tensor in state[kind].items()}
    for hook in hooks:
        hook.post_forward(module, None)
    tensors = (*state["_parameters"].values(), *state["_buffers"].values())
    if any(tensor is not None and tensor.device != device for tensor in tensors):
        return module
    copy = object.__new__(type(module))
    vars(copy).update(state)
    return copy
