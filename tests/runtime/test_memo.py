import gc
import weakref

import pytest
import torch

from ditfuse.runtime.memo import reused
from ditfuse.runtime.step import within


def head(x, rows):
    return x[:rows]


def test_a_view_is_made_once_a_step_for_each_option():
    x = torch.randn(4, 2)
    with within(memo={}):
        first, other = reused(head, [x], 1), reused(head, [x], 2)
        assert reused(head, [x], 1) is first and reused(head, [x], 2) is other
        assert (len(first), len(other)) == (1, 2)
    with within(memo={}):
        assert reused(head, [x], 1) is not first
    assert reused(head, [x], 1) is not reused(head, [x], 1)


@pytest.mark.parametrize(
    "change",
    [torch.Tensor.neg_, torch.Tensor.neg, torch.Tensor.t, lambda x: x.set_(-x)],
    ids=["in place", "another tensor", "another view", "other memory"],
)
def test_a_view_is_never_stale(change):
    x = torch.randn(4, 4)
    with within(memo={}):
        reused(head, [x], 2)
        x = change(x)
        assert torch.equal(reused(head, [x], 2), x[:2])


def test_tensors_without_plain_memory_are_not_kept():
    z, x = torch.randn(4, dtype=torch.complex64).conj(), torch.randn(3, 4)
    with within(memo={}):
        reused(torch.Tensor.resolve_conj, [z])  # A copy, in this case.
        assert torch.equal(reused(torch.Tensor.resolve_conj, [z.mul_(2)]), z)
        assert torch.equal(torch.vmap(lambda row: reused(head, [row], 2))(x), x[:, :2])


def test_only_the_last_tensor_is_held_and_only_for_the_step():
    def use():
        reused(head, [x := torch.randn(4)], 1)
        return weakref.ref(x)

    def alive():
        gc.collect()
        return [reference() is not None for reference in references]

    with within(memo={}):
        references = [use(), use()]
        assert alive() == [False, True]
    assert alive() == [False, False]
