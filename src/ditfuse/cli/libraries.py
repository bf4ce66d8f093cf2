"""Loads the model libraries, and says which recipes know their installed code."""

import contextlib
import importlib
import importlib.util
import logging
import warnings
from collections.abc import Iterator

from ditfuse.patching import search
from ditfuse.patching.family import TABLE
from ditfuse.patching.skipping import ALL_REVIEWED

LIBRARIES = ("diffusers", "transformers", "peft", "torchao")


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """torchao logs an error for each optional extension that it cannot load, among others."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)


def load() -> None:
    with quietly():
        for name in ("diffusers.pipelines.pipeline_utils", "transformers.modeling_utils"):
            importlib.import_module(name)


def findings() -> Iterator[tuple[str, str]]:
    """A line for each library, and then one for each file or class that will run as stock."""
    homes = {name: row.files[0].partition(".")[0] for name, row in TABLE.items()}
    installed = [name for name in LIBRARIES if importlib.util.find_spec(name)]
    missing = {}
    with quietly():
        for file in (file for file in TABLE if homes[file] in installed):
            try:
                search.family_in(TABLE[file])
            except Exception as error:  # An older release lacks the model, or fails in any way.
                missing[file] = f"{type(error).__name__}: {str(error).partition(' (')[0]}"
        present = [own for own in ALL_REVIEWED if own.stock_class is not None]
        outdated = [own for own in present if own.outdated()]
    for library in ("torch", *LIBRARIES):
        own = [reviewed for reviewed in present if reviewed.library == library]
        unknown = sorted({reviewed.names[0] for reviewed in own if reviewed in outdated})
        if own:
            known = len(own) - sum(reviewed in outdated for reviewed in own)
            yield library, f"{known} of {len(own)} recipes know the installed code"
        elif library not in (*installed, "torch"):
            yield library, "not installed"
        yield from (("", f"{name} differs, so it runs as stock") for name in unknown)
        for file, error_text in missing.items():
            if homes[file] == library:
                yield "", f"{file} is not available ({error_text})"
