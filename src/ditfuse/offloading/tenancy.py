"""Puts a pipeline's models under a budget, and takes them out again."""

import functools
import weakref
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from ditfuse.offloading import budget, gates, weights
from ditfuse.offloading.budget import Budget, Tenant, load_of
from ditfuse.offloading.cargo import ONE_AT_A_TIME, Cargo
from ditfuse.offloading.link import Link, link_to
from ditfuse.offloading.plan import Call, bytes_in, in_gib

HOOK = "_hf_hook"
"""accelerate's name, under which pipelines look for the device, and for a hook to remove."""
WHOLE = 2**30
"""A smaller model is not worth streaming, unless it takes more than an eighth of the budget."""
CONTEXT = 2**29
"""Left of a GPU's free memory, for the kernels that libraries are yet to load."""

_METHODS = ("encode", "decode")


class Tenancy:
    """What an offloaded model holds. Any call of it, or of a module in it, passes through here."""

    def __init__(self, model: nn.Module, tenant: Tenant, shared: Budget) -> None:
        self.tenant, self.budget, self.execution_device = tenant, shared, shared.link.device
        self._model = weakref.ref(model)
        self._gated: list[weakref.ref[nn.Module]] = []
        shared.tenants.add(tenant)
        vars(model).update({HOOK: self, "__getstate__": self._state_of_a_copy})
        # Only the model keeps this object, and so the pinned memory, alive.
        self._around = functools.partial(_weakly, weakref.ref(self))
        for name in _METHODS:
            if hasattr(model, name):
                gates.put(model, functools.partial(self._around, name), name)
        gates.put(model, functools.partial(self._around, "forward"))

    def survey(self) -> None:
        model = self._model()
        if model is not None and self.tenant.cargo.survey(model):
            self.budget.forget(self.tenant)

    def close_gates(self) -> None:
        """Pipelines also call parts of a model, such as a text encoder without its head."""
        if (model := self._model()) is not None:
            blocks = self.tenant.cargo.blocks
            parts = [*weights.modules_of(model, blocks)[1:], *blocks]
            self._gated = [*map(weakref.ref, parts)]
            around = functools.partial(self._around, "part")
            for part in parts:
                gates.put(part, around)

    def _open_gates(self) -> None:
        for part in self._gated:
            if (module := part()) is not None:
                gates.remove(module)

    def call(self, name: str, module: nn.Module, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        with ONE_AT_A_TIME:
            model, tenant = self._model(), self.tenant
            if model is None or tenant.cargo.is_running:
                return method(*args, **kwargs)
            given = [own for own in tree_leaves((args, kwargs)) if isinstance(own, Tensor)]
            if torch.is_grad_enabled() and any(
                t.requires_grad for t in (*given, *model.parameters())
            ):
                raise RuntimeError(
                    f"{tenant.name} is offloaded, so it cannot give gradients. Call it under "
                    "torch.no_grad(), or end the offloading with ditfuse.unpatch."
                )
            switches = tuple(key for key, value in vars(model).items() if value is True)
            call = Call(
                (name, type(module).__name__, switches), tuple(own.numel() for own in given)
            )
            try:
                self._open_gates()
                self.survey()
                self._place_shared_weights()
                with self.budget.running(tenant, call, extrapolate=name not in _METHODS):
                    if any(own.ndim and own.device != self.execution_device for own in given):
                        args, kwargs = tree_map_only(Tensor, self._moved, (args, kwargs))
                    if module in tenant.cargo.blocks:
                        return module(*args, **kwargs)
                    return method(*args, **kwargs)
            finally:
                self.close_gates()

    def _moved(self, x: Tensor) -> Tensor:
        """A scalar on the host is a valid operand, and may give other bits on the device."""
        return x.to(self.execution_device) if x.ndim else x

    @weights.as_memory()
    def _place_shared_weights(self) -> None:
        for tensor in self.budget.fixed.values():
            if tensor.device != self.execution_device:
                tensor.data = tensor.to(self.execution_device)

    def pre_forward(self, model: nn.Module, /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        """Pipelines call this to have a model moved. Its calls see to that themselves."""
        return args, kwargs

    def _go_home(self) -> None:
        self.tenant.cargo.keep(False, ())
        self.budget.plan_anew()
        with weights.as_memory():
            for tensor in self.budget.fixed.values():
                tensor.data = tensor.cpu()

    def _state_of_a_copy(self) -> dict[str, Any]:
        """A copy or pickle is of a model on the CPU, which is not offloaded."""
        model: Any = self._model()
        with ONE_AT_A_TIME:
            self.survey()
            self._go_home()
        state = cast(Any, type(model)).__getstate__(model)
        state |= {
            name: state[name].inner for name in _METHODS if type(state.get(name)) is gates.Gate
        }
        ours = (HOOK, "__getstate__", *(name for name in _METHODS if state.get(name) is None))
        return {key: value for key, value in state.items() if key not in ours}

    def detach_hook(self, model: nn.Module) -> nn.Module:
        """Leaves the weights on the CPU, pinned until the caller deletes the attribute."""
        with ONE_AT_A_TIME:
            cargo = self.tenant.cargo
            cargo.settle()
            cargo.changed(model)
            self._go_home()
            self._open_gates()
            for name in _METHODS:
                gates.remove(model, name)
            gates.remove(model)
            vars(model).pop("__getstate__", None)
            self.budget.tenants.discard(self.tenant)
            nn.Module.cpu(model)
            self.budget.link.empty_cache()
        return model


def _weakly(
    tenancy: "weakref.ref[Tenancy]",
    name: str,
    module: nn.Module,
    method: Any,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if (own := tenancy()) is None:
        return method(*args, **kwargs)
    return own.call(name, module, method, *args, **kwargs)


def tenancy_of(model: nn.Module) -> Tenancy | None:
    found = vars(model).get(HOOK)
    return found if isinstance(found, Tenancy) else None


def end(models: Iterable[nn.Module]) -> None:
    for model in models:
        if tenancy := tenancy_of(model):
            tenancy.detach_hook(model)
            del vars(model)[HOOK]


def _obstacles(name: str, model: nn.Module) -> Iterator[Exception]:
    call = model._compiled_call_impl
    if getattr(call, "inner", call) or "_orig_mod" in model._modules:
        yield ValueError(f"{name} is compiled as a whole. Use compile_repeated_blocks instead.")
    for module in model.modules():
        own = vars(module)
        groups = "group_offloading" in getattr(own.get("_diffusers_hook"), "hooks", ())
        if groups or (HOOK in own and not (module is model and tenancy_of(model))):
            remedy = (
                "Load it anew, without group offloading"
                if groups
                else "Call remove_all_hooks() first"
            )
            yield ValueError(f"{name} is already offloaded in another way. {remedy}.")
    for tensor in weights.tensors_of(model):
        if tensor.is_meta:
            yield ValueError(
                f"{name} has weights on the meta device. Load it without a device_map."
            )
        if not (weights.is_plain(tensor) or weights.inside(tensor)):
            yield TypeError(
                f"{name} has a weight of type {type(tensor).__name__}, which offload cannot move. "
                "Use patch with enable_model_cpu_offload()."
            )


def _least(model: nn.Module, cargo: Cargo) -> int:
    blocks = cargo.blocks_in(model)
    trunk = sum(
        own.nbytes for own in set(weights.tensors_of(model, blocks)) if weights.is_plain(own)
    )
    return load_of(trunk, [*map(weights.size_of, blocks)]).least


def checked(models: dict[str, nn.Module], memory: object, device: Any) -> tuple[Link, int]:
    """The link and the budget in bytes. It raises whatever stands in the way, and moves nothing."""
    asked = None if memory is None else bytes_in(memory)
    for name, model in models.items():
        for error in _obstacles(name, model):
            raise error
    if (link := link_to(device)) is None:
        raise RuntimeError(
            f"offload needs a CUDA or ROCm GPU, and PyTorch finds none as {device!r}"
        )
    tensors = {own for model in models.values() for own in weights.tensors_of(model)}
    leaving = sum(own.nbytes for own in tensors if own.is_cuda and weights.is_plain(own))
    free = max(link.room() + leaving - CONTEXT, 0)
    nbytes = int(min(asked or free, free))
    for name, model in models.items():
        if (least := _least(model, _cargo(link, nbytes)) + budget.MARGIN) > nbytes:
            given = (
                f"memory is {in_gib(nbytes)}" if nbytes == asked else f"{in_gib(nbytes)} is free"
            )
            raise ValueError(
                f"{given}, but {name} needs {in_gib(least)} and room for its activations"
            )
    return link, nbytes


def _cargo(link: Link, nbytes: int, fixed: Collection[int] = ()) -> Cargo:
    return Cargo(link, min(WHOLE, nbytes / 8), fixed)


def begin(
    models: dict[str, nn.Module], denoisers: Collection[str], link: Link, nbytes: int
) -> None:
    with ONE_AT_A_TIME:
        earlier = {
            model: own.tenant.cargo for model in models.values() if (own := tenancy_of(model))
        }
        end(models.values())
        names = {model: name for name, model in reversed(models.items())}
        shared = Budget(link, nbytes)
        owned = [{id(own): own for own in weights.tensors_of(model)} for model in names]
        counts = Counter(key for tensors in owned for key in tensors)
        shared.fixed.update(
            (key, own)
            for tensors in owned
            for key, own in tensors.items()
            if counts[key] > 1 and weights.is_plain(own)
        )
        # Denoisers come first, in case that not all can be pinned.
        for model, name in sorted(names.items(), key=lambda item: item[1] not in denoisers):
            cargo = _cargo(link, nbytes, shared.fixed)
            if (old := earlier.pop(model, None)) and old.link.device == link.device:
                cargo.trunk, cargo.blocks = old.trunk, old.blocks  # They are pinned already.
            cargo.survey(model, anew=True)
            Tenancy(model, Tenant(name, cargo, name in denoisers), shared).close_gates()
        link.empty_cache()
