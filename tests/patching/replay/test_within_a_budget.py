"""Replay under `offload`, which takes the blocks of a model that stays on the device."""

import pytest
import torch

from ditfuse.offloading.budget import MARGIN
from ditfuse.offloading.tenancy import tenancy_of
from ditfuse.patching.patcher import offload
from tests.offloading.conftest import keep, uploads  # noqa: F401
from tests.patching.replay.pair import Pair
from tests.patching.replay.test_blocks import blocks
from tests.patching.replay.test_graphs import CHANGES

pytestmark = pytest.mark.usefixtures("uploads")


@pytest.fixture
def pair(device):
    pair = Pair(device, blocks=3)
    offload(pair.twin.cpu(), memory="4GiB")
    return pair


def replayed_in_a_warm_step(pair):
    pair.steps(8)
    before = pair.replayed_blocks
    assert pair.steps(1) == 0
    return pair.replayed_blocks - before


def test_each_block_is_replayed_and_the_plan_comes_to_rest(pair, monkeypatch):
    assert replayed_in_a_warm_step(pair) == len(blocks(pair.twin))
    monkeypatch.setattr(tenancy_of(pair.twin).budget, "_make_room", None)
    pair.steps(2)


@pytest.mark.parametrize("change", ["a weight's values", "its strides", "a module", "a number"])
def test_a_change_is_seen_and_survives(pair, change):
    replayed_in_a_warm_step(pair)
    pair.change(CHANGES[change])
    assert replayed_in_a_warm_step(pair) == len(blocks(pair.twin))
    for own, due in zip(pair.twin.parameters(), pair.stock.parameters(), strict=True):
        assert torch.equal(own.cpu(), due.cpu())


def test_blocks_that_begin_to_stream_lose_their_graphs(pair, request):
    replayed_in_a_warm_step(pair)
    budget, tenant = tenancy_of(pair.twin).budget, tenancy_of(pair.twin).tenant
    request.getfixturevalue("keep")
    budget.nbytes = 1.1 * tenant.need + tenant.load.total + 1.5 * MARGIN
    budget.plan_anew()
    assert replayed_in_a_warm_step(pair) == 1 + len(tenant.cargo.resident) < len(blocks(pair.twin))


def test_nothing_is_captured_without_room(pair, monkeypatch):
    monkeypatch.setattr(tenancy_of(pair.twin).tenant.needs, "of", lambda *_, **__: 3 * 2**30)
    assert replayed_in_a_warm_step(pair) == 0
    assert not tenancy_of(pair.twin).tenant.cargo.slots


@pytest.mark.gpu
def test_the_graphs_stay_within_the_budget(device):
    pair, nbytes = Pair(device, blocks=3), 2**29
    pair.steps(4)  # PyTorch's workspaces are made once for a process.
    pair.twin.cpu()
    torch.cuda.empty_cache(), torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    offload(pair.twin, memory=nbytes)
    assert replayed_in_a_warm_step(pair) == len(blocks(pair.twin))
    assert torch.cuda.max_memory_reserved() - before <= nbytes
