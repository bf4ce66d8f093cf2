"""`patch` and `unpatch`."""

from typing import TypeVar

from ditfuse.patching import search
from ditfuse.patching.forwards import GRAPHS, MARK
from ditfuse.patching.replay.graphs import Graphs
from ditfuse.patching.reporting import Report as Report  # Pickles and programs name this path.
from ditfuse.patching.reporting import report as report
from ditfuse.patching.state import Patch, unmark

Target = TypeVar("Target")


def patch(pipeline_or_model: Target, *, exact: bool = True, graphs: bool = False) -> Target:
    """Makes the known parts of a pipeline or module run their glue as fused kernels.

    Those are denoisers, VAEs, text encoders, the LoRA and quantised layers in them, and the
    conversion to PIL. Each module keeps its class, processor, submodules and state dict. A second
    call is harmless, and its options hold. `exact=False` keeps a kernel even where its bits differ
    from this PyTorch's. `graphs=True` replays the steps of denoisers and text encoders as CUDA
    graphs. Returns its argument, and raises `TypeError` if that holds no known block.
    """
    for model in search.models_in(pipeline_or_model):
        state = vars(model).get(MARK) or Patch()
        state.exact, state.outline = exact, 0
        state.refresh(model)
        if graphs and not all(family.startswith("vae.") for family in state.families):
            vars(model).setdefault(GRAPHS, Graphs())
        else:
            vars(model).pop(GRAPHS, None)
    for processor in search.processors_in(pipeline_or_model):
        state = vars(processor).get(MARK) or Patch(families=(search.PIXELS,))
        state.exact = exact
        state.attach(processor)
    return pipeline_or_model


def unpatch(pipeline_or_model: Target) -> Target:
    """Undoes `patch`, and frees its graphs. All hooks stay in place. Returns its argument."""
    for model in search.models_in(pipeline_or_model):
        vars(model).pop(GRAPHS, None)
        unmark(model)
    for processor in search.processors_in(pipeline_or_model):
        if state := vars(processor).get(MARK):
            state.detach(processor)
    return pipeline_or_model
