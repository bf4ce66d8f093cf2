"""The state of PyTorch's default generators, for checks that must leave no trace in it."""

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor


def _generators(devices: Iterable[torch.device]) -> list[torch.Generator]:
    gpus = [torch.cuda.default_generators[d.index] for d in devices if d.type == "cuda"]
    return [torch.default_generator, *gpus]


def state(devices: Iterable[torch.device]) -> list[Tensor]:
    return [generator.get_state() for generator in _generators(devices)]


@contextlib.contextmanager
def kept(devices: Iterable[torch.device]) -> Iterator[None]:
    gpus = [device for device in devices if device.type == "cuda"]
    with torch.random.fork_rng(gpus):
        yield
