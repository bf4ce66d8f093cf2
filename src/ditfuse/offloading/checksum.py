"""Tells whether weights on a GPU have changed. Version counters miss an edit through `data`.

Each word is stirred with its place in its row, so that no swap or pair of changes cancels.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ditfuse.runtime import choice
from ditfuse.runtime.errors import LoadError
from ditfuse.runtime.experiment import Postponed, experiment
from ditfuse.runtime.launch import Integer, Launch, Pointer, ceil_div

ROW = 2048
_ROWS_AT_ONCE = 512  # The reference needs several times as much memory as it reads.


def launch_for(count: int) -> Launch:
    """For that many words, which are a multiple of 64."""
    from ditfuse.kernels.checksum import checksum_kernel

    operands = [(Pointer(torch.int64, True), ())] * 2
    return Launch(checksum_kernel, ceil_div(count, ROW), 4, operands, (Integer(count, 64, 64), ROW))


@functools.lru_cache(256)
def _launcher(count: int, device: torch.device) -> Callable[[Sequence[int]], None]:
    return choice.bind(launch_for(count), device)


def by_kernel(words: Tensor) -> Tensor:
    sums = words.new_empty(ceil_div(len(words), ROW))
    with torch.cuda.device_of(words):
        _launcher(len(words), words.device)([words.data_ptr(), sums.data_ptr()])
    return sums


def by_reference(words: Tensor) -> Tensor:
    factor, sums = torch.arange(1, 2 * ROW, 2, device=words.device) * 0x2545F4914F6CDD1D, []
    for part in words.split(ROW * _ROWS_AT_ONCE):
        rows = F.pad(part, (0, -len(part) % ROW)).view(-1, ROW)
        for _ in range(2):
            rows = (rows >> 32).bitwise_and_(0xFFFFFFFF).bitwise_xor_(rows).mul_(factor)
        sums.append(rows.sum(1))
    return torch.cat(sums)


@experiment(tuple)
def _kernel_is_right(device: torch.device) -> bool:
    generator = torch.Generator(device).manual_seed(0)
    words = torch.empty(8 * ROW + 64, dtype=torch.int64, device=device)
    words.view(torch.uint8).random_(generator=generator)
    return torch.equal(by_kernel(words), by_reference(words))


def checksum(buffer: Tensor) -> Tensor:
    """A number for each row of the buffer's bytes."""
    words = buffer.view(torch.int64)
    with contextlib.suppress(LoadError, Postponed):
        if (
            len(words)
            and not choice.obstacle(words.device, "auto")
            and _kernel_is_right(words.device)
        ):
            return by_kernel(words)
    return by_reference(words)
