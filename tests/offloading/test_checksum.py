import itertools

import pytest
import torch

from ditfuse.offloading import checksum
from ditfuse.offloading.checksum import ROW, by_kernel, by_reference


def random_words(count, device):
    return torch.randint(-(2**63), 2**63 - 1, (count,), device=device)


@pytest.mark.parametrize("count", [64, ROW, 3 * ROW + 128])
def test_the_kernel_agrees_with_the_reference(count, device, monkeypatch):
    monkeypatch.setattr(checksum, "_ROWS_AT_ONCE", 2)
    words = random_words(count, device)
    assert torch.equal(by_kernel(words), by_reference(words))


@pytest.mark.gpu
def test_a_gpu_takes_the_kernel(monkeypatch):
    buffer = random_words(ROW, "cuda").view(torch.uint8)
    usual = checksum.checksum(buffer)
    monkeypatch.setattr(checksum, "by_reference", None)
    assert torch.equal(checksum.checksum(buffer), usual)


@pytest.mark.parametrize("start", ["random", "zeros"])
def test_no_pair_of_signs_and_no_swap_goes_unseen(start, device):
    words = random_words(2 * ROW + 64, device) * (start == "random")
    usual = checksum.checksum(words.view(torch.uint8))
    for pair in map(list, itertools.combinations([0, 1, 2, 1024, ROW, -1], 2)):
        changes = [words.clone() for _ in range(5)]
        for changed, sign in zip(changes, (2**15, 2**31, 2**47, -(2**63))):
            changed[pair] ^= sign
        changes[-1][pair] = words[pair[::-1]] + (start == "zeros")
        for changed in changes:
            assert not torch.equal(checksum.checksum(changed.view(torch.uint8)), usual)
