import math
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ditfuse.offloading.plan import Load, Needs, Workload, bytes_in, residents, spread

LOADS = st.lists(
    st.builds(Load, st.integers(0, 50), st.lists(st.integers(1, 30), max_size=40)),
    min_size=1,
    max_size=3,
)


@pytest.mark.parametrize(
    ("memory", "nbytes"),
    [("16GiB", 2**34), ("1.5 gb", 15 * 10**8), ("512MiB", 2**29), ("7B", 7), (12, 12), (8e9, 8e9)],
)
def test_a_size(memory, nbytes):
    assert bytes_in(memory) == nbytes


@pytest.mark.parametrize(
    "memory", ["16", "16G", "GiB", "-1GiB", "0B", 0, -5, 0.5, True, math.inf, [1]]
)
def test_a_bad_size(memory):
    with pytest.raises(ValueError, match=r'memory is .*; expected .* like "16GiB"'):
        bytes_in(memory)


def taken(loads, kept):
    return sum(
        load.total
        if len(own) == len(load.blocks)
        else load.least + sum(load.blocks[b] for b in own)
        for load, own in zip(loads, kept)
    )


@given(LOADS, st.integers(0, 1500))
def test_a_plan_fits_and_wastes_less_than_any_streamed_block(loads, spare):
    room = sum(load.least for load in loads) + spare
    kept = residents(loads, room)
    streamed = [
        n for load, own in zip(loads, kept) for b, n in enumerate(load.blocks) if b not in own
    ]
    assert taken(loads, kept) <= room
    assert bool(streamed) == (sum(load.total for load in loads) > room)
    if len(loads) == 1 and streamed:
        assert room - taken(loads, kept) < min(streamed)


@given(st.integers(2, 100), st.floats(0.05, 1))
def test_any_share_of_the_blocks_lies_evenly_and_includes_the_last(count, share):
    kept = sorted(spread([1] * count)[: max(int(count * share), 1)])
    assert kept[-1] == count - 1
    assert max(b - a for a, b in pairwise([-1, *kept])) <= 2 * count / len(kept) + 1


def test_the_streamed_bytes_lie_evenly_although_the_first_blocks_are_larger():
    sizes = [2] * 20 + [1] * 40
    streamed = spread(sizes)[30:]
    thirds = [sum(sizes[block] for block in streamed if block // 20 == own) for own in range(3)]
    assert max(thirds) <= 1.3 * min(thirds)


def test_needs_are_measured_twice_and_then_only_grow():
    needs, call = Needs(), Workload("forward", (100, 10))
    seen = []
    for need in (900, 300, 200, 400):
        seen.append((needs.is_measured(call), needs.of(call, True)))
        needs.note(call, need)
    assert seen == [(False, math.inf), (False, 900), (True, 300), (True, 300)]
    assert needs.of(call, True) == 400


def test_a_new_size_is_bounded_by_the_square_of_its_growth():
    needs = Needs()
    needs.note(Workload("forward", (100, 10)), 50)
    sizes = [(50, 10), (200, 10), (100, 30), (100,)]
    assert [needs.of(Workload("forward", own), True) for own in sizes] == [50, 200, 450, math.inf]
    assert needs.of(Workload("decode", (100, 10)), True) == math.inf
    assert needs.of(Workload("forward", (50, 10)), False) == math.inf
