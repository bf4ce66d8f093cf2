"""Puts a pipeline's models under a budget, and takes them out again."""

from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any

from torch import Tensor, nn

from ditfuse.offloading import budget, weights
from ditfuse.offloading.budget import Budget, Tenant, load_of
from ditfuse.offloading.cargo import ONE_AT_A_TIME, Cargo
from ditfuse.offloading.link import Link, link_to
from ditfuse.offloading.plan import bytes_in, in_gib
from ditfuse.offloading.tenancy import HOOK, Tenancy, tenancy_of

CONTEXT = 2**29
"""Left of a GPU's free memory, for the kernels that libraries are yet to load."""


def _check_model(name: str, model: nn.Module) -> None:
    call = model._compiled_call_impl
    if getattr(call, "inner", call) or "_orig_mod" in model._modules:
        raise ValueError(f"{name} is compiled as a whole. Use compile_repeated_blocks instead.")
    otherwise = f"{name} is already offloaded in another way."
    for module in model.modules():
        if weights.has_diffusers_hook(module, "group_offloading"):
            raise ValueError(f"{otherwise} Load it anew, without group offloading.")
        if HOOK in vars(module) and not (module is model and tenancy_of(model)):
            raise ValueError(f"{otherwise} Call remove_all_hooks() first.")
    for tensor in weights.tensors_of(model):
        if tensor.is_meta:
            raise ValueError(f"{name} has weights on the meta device. Load it with no device_map.")
        if not (weights.is_movable(tensor) or weights.inside(tensor)):
            raise TypeError(
                f"{name} has a weight of type {type(tensor).__name__}, which offload cannot move. "
                "Use patch with enable_model_cpu_offload()."
            )


def _budget_for(models: dict[str, nn.Module], asked: int | None, link: Link) -> int:
    tensors = {own for model in models.values() for own in weights.tensors_of(model)}
    leaving = sum(own.nbytes for own in tensors if own.is_cuda and weights.is_movable(own))
    free = max(link.room() + leaving - CONTEXT, 0)
    nbytes = int(min(asked or free, free))
    given = f"memory is {in_gib(nbytes)}" if nbytes == asked else f"{in_gib(nbytes)} is free"
    for name, model in models.items():
        blocks = Cargo(link, nbytes).blocks_in(model)
        load = load_of(weights.size_of(model, blocks), [*map(weights.size_of, blocks)])
        if (least := load.least + budget.MARGIN) > nbytes:
            raise ValueError(f"{given}, but {name} needs {in_gib(least)} beside its activations")
    return nbytes


def _shared_weights(models: Iterable[nn.Module]) -> dict[int, Tensor]:
    counts = Counter(own for model in models for own in set(weights.tensors_of(model)))
    return {id(own): own for own, count in counts.items() if count > 1 and weights.is_movable(own)}


def begin(
    models: dict[str, nn.Module], denoisers: Collection[str], memory: object, device: Any
) -> None:
    """Whatever stands in the way is raised before anything moves."""
    asked = None if memory is None else bytes_in(memory)
    for name, model in models.items():
        _check_model(name, model)
    if (link := link_to(device)) is None:
        raise RuntimeError(f"offload needs a CUDA or ROCm GPU, and there is none as {device!r}")
    with ONE_AT_A_TIME:
        nbytes = _budget_for(models, asked, link)
        names = {model: name for name, model in reversed(models.items())}
        earlier = {model: own.tenant.cargo for model in names if (own := tenancy_of(model))}
        end(names)
        shared = Budget(link, nbytes, _shared_weights(names))
        # Denoisers come first, in case that not all can be pinned.
        for model, name in sorted(names.items(), key=lambda item: item[1] not in denoisers):
            cargo = Cargo(link, nbytes, shared.fixed)
            if (old := earlier.pop(model, None)) and old.link.device == link.device:
                cargo.trunk, cargo.blocks = old.trunk, old.blocks  # They are pinned already.
            cargo.survey(model, anew=True)
            Tenancy(model, Tenant(name, cargo, name in denoisers), shared).close_gates()
        link.empty_cache()


def end(models: Iterable[nn.Module]) -> None:
    for model in models:
        if tenancy := tenancy_of(model):
            tenancy.detach_hook(model)
            del vars(model)[HOOK]
