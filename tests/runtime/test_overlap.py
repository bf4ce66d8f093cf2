import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ditfuse.runtime.overlap import overlap, overlaps_itself

MEMORY = torch.zeros(4096, dtype=torch.uint8)


@st.composite
def views(draw):
    axes = draw(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 12)), max_size=3))
    memory = MEMORY.view(draw(st.sampled_from([torch.uint8, torch.int16, torch.int32])))
    return memory.as_strided(
        [size for size, _ in axes], [step for _, step in axes], draw(st.integers(0, 16))
    )


def byte_addresses(view):
    size = view.element_size()
    elements = torch.arange(4096).as_strided(view.shape, view.stride(), view.storage_offset())
    return [
        element * size + byte for element in elements.flatten().tolist() for byte in range(size)
    ]


@settings(max_examples=400)
@given(views(), views())
def test_against_listing_every_byte(a, b):
    of_a, of_b = byte_addresses(a), byte_addresses(b)
    assert overlap(a, b) == bool(set(of_a) & set(of_b))
    assert overlaps_itself(a) == (len(set(of_a)) < len(of_a))


def test_rows_at_different_steps_in_different_columns_are_apart():
    b = torch.empty(3, 65_537, 16, dtype=torch.float16)
    for x, y in ((b[:1, ::2], b[:1, :32768]), (b[:, ::3], b[:, ::7]), (b[:, 1::2], b[1:, ::5])):
        assert not overlap(x[..., :8], y[..., 8:]) and overlap(x[..., :9], y[..., 8:])
    assert not overlap(b[0, ::2], b[0, 1::4])


def test_large_interleaved_slices_are_apart():
    q, k, _ = torch.empty(2, 40_000, 3, 4, 8, dtype=torch.uint8).unbind(2)
    assert not overlap(q, k) and not overlap(q[:, :512], q[:, 512:])
    assert overlap(q[:, :513], q[:, 512:])
