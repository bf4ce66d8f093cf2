"""`Mover`: makes `to` fast for a model that an offloading hook moves as a whole."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ditfuse.offloading.cargo import ONE_AT_A_TIME, Cargo
from ditfuse.offloading.link import Link
from ditfuse.offloading.weights import has_diffusers_hook, modules_of, tensors_of

_APPLY = "_apply"


class Mover:
    """It stands in for the model's `_apply`, in which all of PyTorch's moves and casts end.

    PyTorch's own runs after it, if anything is left to do: for gradients and unknown weights.
    """

    def __init__(self, model: nn.Module, link: Link) -> None:
        self._model, self.cargo = weakref.ref(model), Cargo(link)
        self.is_wanted = False
        """A hook is about to move the model to the device, and will then see to the waiting."""
        self.has_sent = False
        self.casts = False
        """Its layers replace their weights in each call, which must then be taken back."""
        vars(model)[_APPLY] = self

    def __call__(self, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        model: Any = self._model()
        with ONE_AT_A_TIME:
            cargo = self.cargo
            goes_home = recurse and not self.is_wanted and self._goes_home(convert)
            if self.is_wanted:
                cargo.survey(model)
                self.has_sent = True
                cargo.send_all()
                modules = modules_of(model)
                self.casts = any(has_diffusers_hook(own, "layerwise_casting") for own in modules)
            elif goes_home and cargo.held:
                cargo.survey(model)
                cargo.keep(False, ())
            if (self.is_wanted or goes_home) and _is_done(model, convert):
                return model
            result = type(model)._apply(model, convert, recurse)
            for parcel in () if goes_home or self.is_wanted else cargo.changed(model):
                parcel.image, parcel.homes = None, []  # Its tensors keep whatever they point to.
            return result

    def _goes_home(self, convert: Callable[[Tensor], Tensor]) -> bool:
        return convert(torch.empty(0, device=self.cargo.link.device)).is_cpu

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model moves as stock."""
        model: Any = self._model()
        return functools.partial, (type(model)._apply, model)


@torch.no_grad()
def _is_done(model: nn.Module, convert: Callable[[Tensor], Tensor]) -> bool:
    """Whether `_apply` would change nothing. Tensors that are alike are converted alike."""
    modules, tensors = modules_of(model), tensors_of(model)
    if any(type(own)._apply is not nn.Module._apply or _APPLY in vars(own) for own in modules[1:]):
        return False
    if type(model)._apply is not nn.Module._apply or {*map(type, tensors)} - {Tensor, nn.Parameter}:
        return False
    if any(type(own) is nn.Parameter and own.grad is not None for own in tensors):
        return False
    kinds = {(own.device, own.dtype, own.stride()): own for own in tensors}
    return all(convert(own) is own for own in kinds.values())


def mover_of(model: nn.Module) -> Mover | None:
    found = vars(model).get(_APPLY)
    return found if isinstance(found, Mover) else None


def release(model: nn.Module) -> None:
    """The weights stay where they are, and are no longer pinned."""
    with ONE_AT_A_TIME:
        if mover := mover_of(model):
            mover.cargo.settle()
            del vars(model)[_APPLY]
