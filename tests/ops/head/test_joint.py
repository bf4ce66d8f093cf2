import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ditfuse.ops.head.call import head_fields
from ditfuse.ops.head.joint import JOINT_NORM_ROPE, JointCall, joint_fields
from ditfuse.ops.head.qk_norm_rope import qk_norm_rope
from ditfuse.ops.norm import Norm
from ditfuse.ops.rope import Rope
from ditfuse.runtime import trial
from ditfuse.runtime.choice import backend
from ditfuse.runtime.step import counting
from tests.support.bits import as_on_gpu, assert_agree, assert_same_bits, on_reference
from tests.support.tensors import DTYPES, SEEDS, maker, real_strides


def stream(make, batch, tokens, size=64, rotates=True, kind="rms"):
    """As `head_fields` takes it."""
    norms = [Norm(kind, 1e-6, make(size)) if kind else None for _ in "qk"]
    rope = Rope(*make(2, tokens, size)) if rotates else None
    return *make(batch, tokens, 3, 2, size).unbind(2), *norms, rope


def fields(streams, head_major=False):
    return joint_fields(*(head_fields(*own, None, head_major) for own in streams))


def fused(streams, head_major=False):
    return JOINT_NORM_ROPE(fields(streams, head_major), (None,) * 3)


def one_by_one(streams, head_major=False):
    parts = [
        (*qk_norm_rope(q, k, q_norm=q_norm, k_norm=k_norm, rope=rope), v)
        for q, k, v, q_norm, k_norm, rope in streams
    ]
    axis = 1 + head_major
    return [
        torch.cat([x.transpose(1, axis) for x in pair], axis).transpose(1, axis)
        for pair in zip(*parts)
    ]


@given(
    batch=st.integers(1, 3),
    lengths=st.tuples(st.integers(1, 9), st.integers(1, 9)),
    size=st.sampled_from([6, 64]),
    rotates=st.booleans(),
    kind=st.sampled_from(["", "rms", "layer"]),
    head_major=st.booleans(),
    element=DTYPES,
    seed=SEEDS,
)
@pytest.mark.each_triton
def test_any_two_streams(device, batch, lengths, size, rotates, kind, head_major, element, seed):
    torch.manual_seed(seed)
    make, size = maker(device, element), 64 if kind else size
    streams = [
        stream(make, batch, lengths[0], size, rotates, kind),
        stream(make, batch, lengths[1], size, kind=kind),
    ]
    due = on_reference(lambda: one_by_one(streams, head_major))
    assert_agree(lambda: fused(streams, head_major), lambda: due)
    got = on_reference(lambda: fused(streams, head_major))
    assert [*map(real_strides, got)] == [*map(real_strides, due)]


@pytest.mark.parametrize("trained", [(0, 1, 2, 3, 4, 5), (0,), (2, 4), (5,)], ids=str)
def test_gradients_of_any_inputs(device, trained, backward_launches):
    make = maker(device, torch.bfloat16)
    streams, seeds = [stream(make, 2, 3), stream(make, 2, 5)], make(3, 2, 8, 2, 64)
    streams = [[x.clone() for x in own[:3]] + [*own[3:]] for own in streams]
    inputs = [streams[place // 3][place % 3].requires_grad_() for place in trained]

    def gradients(function):
        with as_on_gpu(), torch.enable_grad():
            pairs = [(y, dy) for y, dy in zip(function(streams), seeds) if y.requires_grad]
            assert len(pairs) == len({place % 3 for place in trained})
            results, given = zip(*pairs)
            return torch.autograd.grad(results, inputs, given)

    with backend("torch"):
        due = gradients(one_by_one)
    with backend("triton"), counting() as tally:
        assert_same_bits(gradients(fused), due)
    launches = sum(place % 3 < 2 for place in trained)
    assert (backward_launches["head_backward"], tally.fused) == (launches, 1 + launches)


def test_streams_that_do_not_fit_together_are_refused(device):
    make = maker(device, torch.bfloat16)
    with pytest.raises(ValueError, match=r"the second q gives .* \[1, 5, 2, 64\]; expected"):
        fused([stream(make, 2, 3), stream(make, 1, 5)])


def test_the_self_check_gives_each_stream_half_of_its_elements(device):
    make = maker(device, torch.bfloat16)
    call = JointCall(*fields([stream(make, 2, 3), stream(make, 2, 64)]))
    outs = [make(*result.shape) for result in call.check()]
    twin = trial.stand_in(call, outs, call.plan(outs)).call
    assert [2 * x.numel() / trial.ELEMENTS for x in (twin.q, twin.q_second)] == [
        pytest.approx(1, rel=0.01)
    ] * 2
