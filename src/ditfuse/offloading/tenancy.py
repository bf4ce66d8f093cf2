"""`Tenancy`: takes each call of an offloaded model through its budget."""

import functools
import weakref
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from ditfuse.offloading import gates, weights
from ditfuse.offloading.budget import Budget, Tenant
from ditfuse.offloading.cargo import ONE_AT_A_TIME
from ditfuse.offloading.plan import Workload

HOOK = "_hf_hook"
"""accelerate's name, under which pipelines look for the device, and for a hook to remove."""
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
            call = Workload(
                (name, type(module).__name__, switches), tuple(own.numel() for own in given)
            )
            try:
                self._open_gates()
                self.survey()
                self._move_shared_weights(self.execution_device)
                # Code that runs first may edit the weights that an early upload would read.
                at_once = not (module._forward_pre_hooks or "forward" in vars(module))
                with self.budget.running(tenant, call, name not in _METHODS, at_once):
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

    @weights.as_memory
    def _move_shared_weights(self, device: torch.device) -> None:
        for tensor in self.budget.fixed.values():
            if tensor.device != device:
                tensor.data = tensor.to(device)

    def pre_forward(self, model: nn.Module, /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        """Pipelines call this to have a model moved. Its calls see to that themselves."""
        return args, kwargs

    def _go_home(self) -> None:
        self.tenant.cargo.keep(False, ())
        self.budget.plan_anew()
        self._move_shared_weights(torch.device("cpu"))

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


def _weakly(tenancy: Any, name: str, module: Any, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    own = tenancy()
    return own.call(name, module, method, *args, **kwargs) if own else method(*args, **kwargs)


def tenancy_of(model: nn.Module) -> Tenancy | None:
    found = vars(model).get(HOOK)
    return found if isinstance(found, Tenancy) else None
