"""Code that must run for each call, and so rules a replay out. A replay runs no Python."""

import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from ditfuse.offloading.tenancy import tenancy_of
from ditfuse.patching.forwards import is_class_forward
from ditfuse.patching.replay.code import Function
from ditfuse.patching.skipping import COLLECTING, FAMILIAR_CODE, class_of, only_collects


def in_surroundings() -> str | None:
    if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
        return "there is a hook on all modules"
    if torch._C._len_torch_dispatch_stack() or torch._C._len_torch_function_stack():
        return "a dispatch or function mode is on"
    collector = getattr(sys.modules.get(COLLECTING), "_active_collector", None)
    return "a model around it collects its states" if collector and collector.get() else None


def in_code(functions: Iterable[Function]) -> str | None:
    unknown = next((function for function in functions if not function.is_known), None)
    return f"it runs {unknown}, which is not a known library's" if unknown else None


def moving_weights(module: nn.Module) -> bool:
    """Whether a hook around it offloads or shards its weights."""
    own = vars(module)
    names = getattr(own.get("_diffusers_hook"), "hooks", ())
    is_grouped = any("group_offloading" in name for name in names)
    is_sharded = class_of(module) is not type(module)
    return is_grouped or is_sharded or "_hf_hook" in own or tenancy_of(module) is not None


def in_module(module: nn.Module, is_outermost: bool) -> str | None:
    """The hooks and wrappers of the outermost one run outside its graph."""
    name, own = type(module).__name__, vars(module)
    if moving_weights(module):
        return f"its {name} is under offloading or sharding"
    if getattr(own.get("processor"), "_parallel_config", None) is not None:
        return f"its {name} works with other ranks"
    if not is_outermost:
        hooks = (*own["_forward_hooks"].values(), *own["_forward_pre_hooks"].values())
        if not all(map(only_collects, hooks)):
            return f"its {name} has a hook"
        if "forward" in own and not is_class_forward(own["forward"], module):
            return f"a cache, casting or other code wraps the forward of its {name}"
        if own.get("_compiled_call_impl"):
            return f"its {name} is compiled"
    if not type(module).__module__.startswith(FAMILIAR_CODE):
        return f"its {name} is not a known library's"
    return None


def has_padding(keywords: dict[str, Any]) -> bool | None:
    """What transformers asks the GPU about a mask, unless it is being captured.

    Under capture it takes the answer to be yes. None says that there is no such mask.
    """
    mask = keywords.get("attention_mask")
    return not mask.all() if isinstance(mask, Tensor) and mask.dim() == 2 else None


def first_sync(places: Iterable[str], padded: bool | None) -> str | None:
    """An experiment waits only once. A capture does not ask whether a mask has padding."""
    harmless = [
        "ditfuse/runtime/",
        "ditfuse/ops/",
        *["transformers/masking_utils.py"] * bool(padded),
    ]
    for place in places:
        if not any(part in place.replace("\\", "/") for part in harmless):
            return f"the host waits for the GPU at {place}"
    return None
