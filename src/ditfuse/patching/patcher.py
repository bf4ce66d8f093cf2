"""`patch`, `offload` and `unpatch`."""

import warnings
from typing import Literal, TypeVar

import torch

from ditfuse.offloading import admission, whole
from ditfuse.patching import model_offload, search
from ditfuse.patching.forwards import GRAPHS, MARK
from ditfuse.patching.patch import Patch, unmark
from ditfuse.patching.replay.graphs import MOST_GRAPHS, Graphs
from ditfuse.runtime.choice import is_disabled

Target = TypeVar("Target")


def patch(
    pipeline_or_model: Target,
    *,
    exact: bool = True,
    graphs: bool | Literal["frozen"] = False,
    max_graphs: int = MOST_GRAPHS,
) -> Target:
    """Makes the known parts of a pipeline or module run their glue as fused kernels.

    Those are denoisers, VAEs, text encoders, the LoRA and quantised layers in them, and the
    conversion to PIL. Each module keeps its class, processor, submodules and state dict. A second
    call is harmless, and its options hold. `exact=False` keeps a kernel even where its bits differ
    from this PyTorch's. `graphs=True` replays steps, blocks and a VAE's tiles as CUDA graphs, at
    most `max_graphs` for each. `graphs="frozen"` replays those that exist, and captures no more.
    Returns its argument, and raises `TypeError` if that holds no known block.
    """
    if isinstance(graphs, str) and graphs != "frozen":
        raise ValueError(f"graphs is {graphs!r}; expected True, False or 'frozen'")
    if type(max_graphs) is not int or max_graphs < 1:
        raise ValueError(f"max_graphs is {max_graphs!r}; expected a whole number of 1 or more")
    if is_disabled():
        return pipeline_or_model
    found = search.search(pipeline_or_model)
    if found.unknown_denoisers and not any(MARK in vars(model) for model in found.models):
        names = " and ".join(dict.fromkeys(type(own).__name__ for own in found.unknown_denoisers))
        warnings.warn(
            f"ditfuse has no recipe for {names}, so denoising runs as stock. To fuse it, use "
            'torch.compile(model, backend="ditfuse").',
            RuntimeWarning,
            stacklevel=2,
        )
    for model in found.models:
        state = vars(model).get(MARK) or Patch()
        state.exact, state.outline = exact, None
        state.refresh(model)
        if graphs:
            vars(model).setdefault(GRAPHS, Graphs()).set_options(max_graphs, graphs == "frozen")
        else:
            vars(model).pop(GRAPHS, None)
    for processor in found.processors.values():
        state = vars(processor).get(MARK) or Patch()
        state.exact = exact
        state.attach(processor)
    model_offload.SERVED.update(search.parts_of(pipeline_or_model).values())
    return pipeline_or_model


def offload(
    pipeline_or_model: Target,
    *,
    memory: int | str | None = None,
    device: torch.device | str | int = "cuda",
) -> Target:
    """Runs a pipeline or model that is on the CPU within so much of a GPU's memory.

    As many blocks as fit stay on the GPU, and the others are uploaded while those work. `memory` is
    in bytes or like `"16GiB"`, and covers activations too. None is what is free now. It patches
    whatever has a recipe. `unpatch` ends it, and leaves the weights on the CPU. Returns its
    argument.
    """
    parts = search.parts_of(pipeline_or_model)
    if not parts:
        raise search.unknown(pipeline_or_model)
    admission.begin(parts, search.denoisers_of(pipeline_or_model), memory, device)
    found = search.search(pipeline_or_model)
    if not all(MARK in vars(own) for own in (*found.models, *found.processors.values())):
        patch(pipeline_or_model)
    return pipeline_or_model


def unpatch(pipeline_or_model: Target) -> Target:
    """Undoes `patch` and `offload`, and frees graphs and pinned memory. Returns its argument.

    All hooks stay in place.
    """
    found, parts = search.search(pipeline_or_model), search.parts_of(pipeline_or_model).values()
    admission.end(parts)
    for part in parts:
        model_offload.SERVED.discard(part)
        whole.release(part)
    for model in found.models:
        vars(model).pop(GRAPHS, None)
        unmark(model)
    for processor in found.processors.values():
        if state := vars(processor).get(MARK):
            state.detach(processor)
    return pipeline_or_model
