"""Speeds up `enable_model_cpu_offload()` and the automatic offload of modular pipelines.

Their hooks stay in place and decide what moves when. Only the moves themselves are ours.
"""

import sys
import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import nn

from ditfuse.offloading import link, whole
from ditfuse.offloading.cargo import ONE_AT_A_TIME, Cargo
from ditfuse.offloading.weights import has_diffusers_hook, modules_of
from ditfuse.patching import forwards
from ditfuse.patching.family import TABLE
from ditfuse.patching.forwards import MARK, Method, Wrap
from ditfuse.patching.replay.obstacles import in_module
from ditfuse.patching.skipping import FAMILIAR_CODE

SERVED: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()
"""The parts of patched pipelines, since those without a recipe have no mark."""

_SETUP = "_ditfuse_setup"
_is_renewing = ContextVar("ditfuse_renewing_hooks", default=False)


def _mover(hook: Any, model: nn.Module) -> whole.Mover | None:
    if has_diffusers_hook(model, "group_offloading") or not (
        model in SERVED or MARK in vars(model)
    ):
        return None
    mover, device = whole.mover_of(model), torch.device(hook.execution_device)
    if mover and device in (mover.cargo.link.device, torch.device(mover.cargo.link.device.type)):
        return mover
    whole.release(model)
    way = link.link_to(device)
    return None if way is None else whole.Mover(model, way)


def _reads_blocks_in_turn(model: nn.Module) -> bool:
    """Whether no code is there that might read a block's weights before it calls that block."""
    cls, forward = type(model), vars(model).get("_old_forward")
    is_known = cls.__module__.startswith("transformers.") or any(
        cls.__name__ == row.model and cls.__module__ in row.files for row in TABLE.values()
    )
    return (
        is_known
        and forwards.is_class_forward(forward, model)
        and forwards.stock_of(cls.forward).__module__.startswith(FAMILIAR_CODE)
        and not any(in_module(own, False) for own in model.modules() if own is not model)
    )


def _run_once(model: nn.Module, cargo: Cargo, forward: Method, /, *args: Any, **kwargs: Any) -> Any:
    vars(model)["_old_forward"] = forward
    with ONE_AT_A_TIME, cargo.running():
        return forward(*args, **kwargs)


def _before_a_call(cls: type, stock: Method, name: str) -> Method:
    def pre_forward(hook: Any, model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or (mover := _mover(hook, model)) is None:
            return stock(hook, model, *args, **kwargs)
        with ONE_AT_A_TIME:
            cargo, overlaps = mover.cargo, False
            try:
                mover.is_wanted, mover.has_sent = True, False
                result = stock(hook, model, *args, **kwargs)
                # Without arguments, it is only a request to move the model.
                is_call = bool(args or kwargs) and "_old_forward" in vars(model)
                if mover.has_sent and is_call and cargo.blocks:
                    overlaps = _reads_blocks_in_turn(model)
                if overlaps or (is_call and mover.casts and not cargo.is_running):
                    own = vars(model)
                    own["_old_forward"] = partial(_run_once, model, cargo, own["_old_forward"])
                return result
            finally:
                mover.is_wanted = False
                if mover.has_sent and not overlaps:
                    cargo.settle()

    return pre_forward


def _on_removal(cls: type, stock: Method, name: str) -> Method:
    def detach_hook(hook: Any, model: nn.Module) -> Any:
        if not _is_renewing.get():
            whole.release(model)
        return stock(hook, model)

    return detach_hook


def _renewing(cls: type, stock: Method, name: str) -> Method:
    """A pipeline removes its hooks and makes new ones after each call, and to load a LoRA."""

    def enable(*args: Any, **kwargs: Any) -> Any:
        token = _is_renewing.set(True)
        try:
            return stock(*args, **kwargs)
        finally:
            _is_renewing.reset(token)

    return enable


def _setup(pipeline: Any) -> list[object] | None:
    """All that a renewal would replace or refuse. None if it has more to do than that."""
    models = [own for own in pipeline.components.values() if isinstance(own, nn.Module)]
    if {own.model for own in pipeline._all_hooks} != {*models} or not SERVED.issuperset(models):
        return None
    for model in models:
        for own in modules_of(model):
            is_hooked = own is not model and "_hf_hook" in vars(own)
            if is_hooked or has_diffusers_hook(own, "group_offloading"):
                return None
    hooked = [vars(own).get(name) for own in models for name in ("_hf_hook", "forward")]
    return [pipeline.model_cpu_offload_seq, pipeline._offload_device, *models, *hooked]


def _keeping_hooks(cls: type, stock: Method, name: str) -> Method:
    """New hooks would be just like the old, and take the host a twentieth of a quick picture."""
    renew = _renewing(cls, stock, name)

    def enable(pipeline: Any, /, *args: Any, **kwargs: Any) -> None:
        hooks = getattr(pipeline, "_all_hooks", ())
        known = hooks and getattr(hooks[0], _SETUP, None)
        is_again = known and not args and kwargs == {"device": pipeline._offload_device}
        if is_again and known == _setup(pipeline):
            for hook in hooks:
                hook.offload()
            torch.cuda.empty_cache()
        else:
            renew(pipeline, *args, **kwargs)
            for hook in pipeline._all_hooks[:1]:
                setattr(hook, _SETUP, _setup(pipeline))

    return enable


def _quickly_if_none(owner: Any, stock: Method, name: str) -> Method:
    """Each question for a pipeline's device has diffusers fail a `hasattr` on every module."""

    def find(module: nn.Module) -> Any:
        is_ours = not torch.compiler.is_compiling() and module in SERVED
        if is_ours and not any(
            has_diffusers_hook(own, "group_offloading") for own in modules_of(module)
        ):
            return None
        return stock(module)

    return find


_OF_HOOKS: dict[str, Wrap] = {"pre_forward": _before_a_call, "detach_hook": _on_removal}
_OF_LOADERS: dict[str, Wrap] = {"_func_optionally_disable_offloading": _renewing}
_METHODS: dict[str, dict[str, Wrap]] = {
    "accelerate.hooks:CpuOffload": _OF_HOOKS,
    "diffusers.modular_pipelines.components_manager:CustomOffloadHook": _OF_HOOKS,
    "diffusers.pipelines.pipeline_utils:DiffusionPipeline": {
        "enable_model_cpu_offload": _keeping_hooks
    },
    "diffusers.hooks.group_offloading": {"_get_top_level_group_offload_hook": _quickly_if_none},
    "diffusers.loaders.lora_base": _OF_LOADERS,
    "diffusers.loaders.peft": _OF_LOADERS,
}


def methods() -> Iterator[tuple[Any, str, Wrap]]:
    """Those to intercept, of the libraries that something else has imported."""
    for path, wraps in _METHODS.items():
        file, _, name = path.partition(":")
        owner = sys.modules.get(file)
        if owner := getattr(owner, name, None) if name else owner:
            yield from ((owner, method, wrap) for method, wrap in wraps.items())
