"""A family is the recipes of one architecture. `ditfuse.models` fills the table of them."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ditfuse.patching.recipe import Recipe


class Kind(enum.Enum):
    """Each is named after its folder of recipes."""

    DENOISER = "denoisers"
    VAE = "vae"
    TEXT_ENCODER = "text"
    PROCESSOR = "output"
    LAYER = "linear"


@dataclass(frozen=True, eq=False)
class Family:
    blocks: Sequence[Recipe] = ()
    """A model is of this family if it holds one of them."""
    parts: Sequence[Recipe] = ()
    """They apply only inside a block."""
    beside: Sequence[Recipe] = ()
    """They apply anywhere in such a model."""
    dense_streams: type | None = None
    """The model that keeps its tokens transposed, but only hands them from block to block."""
    stream_readers: str = ""
    """A pattern for the names of its modules that get them. Each must be what stock has there."""

    @property
    def recipes(self) -> list[Recipe]:
        return [*self.blocks, *self.beside, *self.parts]


class Row(NamedTuple):
    kind: Kind
    model: str
    files: Sequence[str]
    """The library's modules that define the model and its blocks, with the model's first."""
    load: Callable[[], Family]


TABLE: dict[str, Row] = {}
