"""The stages that VAE recipes combine, against the eager code that they stand for."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from ditfuse.ops.channel import axes, position_norms
from ditfuse.ops.channel import call as channel
from ditfuse.ops.channel.call import ChannelCall
from ditfuse.ops.channel.fields import PAD_MODES
from ditfuse.runtime.step import counting
from tests.support.bits import as_on_gpu, assert_agree, assert_same_bits, on_kernel
from tests.support.tensors import DTYPES, SEEDS, VALUES, maker, values

PLANAR, LAST, BY_FRAME = (0, 1, 2, 3, 4), (0, 2, 3, 4, 1), (0, 2, 1, 3, 4)
ORDERS = st.sampled_from([PLANAR, LAST, BY_FRAME])


def run(call):
    return channel.run(call, (None,) * (1 + call.keeps_sum + bool(call.tail)))


def wide(parameter):
    return parameter[:, None, None, None]


@given(
    shape=st.tuples(st.integers(1, 2), st.sampled_from([4, 6, 40]), *[st.integers(2, 3)] * 3),
    terms=st.sampled_from(["", "b", "r", "brs"]),
    norm=st.sampled_from(["", "group", "unit", "rms", "rsqrt"]),
    flags=st.tuples(*[st.booleans()] * 5),
    padding=st.tuples(*[st.integers(0, 1)] * 6),
    modes=st.tuples(st.sampled_from(PAD_MODES), st.sampled_from(PAD_MODES[:2])),
    orders=st.tuples(ORDERS, ORDERS, ORDERS),
    element=DTYPES,
    kind=VALUES,
    seed=SEEDS,
)
@pytest.mark.each_triton
def test_any_shape(device, shape, terms, norm, flags, padding, modes, orders, element, kind, seed):
    torch.manual_seed(seed)
    make, channels = maker(device, element), shape[1]
    keeps_sum, activated, doubles_space, doubles_time, remembers = flags
    remembers = remembers and padding[4] and modes[1] == "constant" and not doubles_space
    per_frame = norm == "group" and orders[1] == BY_FRAME
    call = ChannelCall(
        axes.arranged(values(shape, element, device, kind), orders[0]),
        bias=make(channels) if "b" in terms else None,
        residual=make(*shape) if "r" in terms else None,
        residual_bias=make(channels) if "s" in terms else None,
        weight=make(channels) if norm in ("group", "unit", "rsqrt") else None,
        shift=make(channels) if norm in ("group", "rsqrt") else None,
        history=make(*shape[:2], 1, *shape[3:]) if remembers else None,
        keeps_sum=keeps_sum,
        norm=norm,
        norm_axes=PLANAR if norm == "group" and not per_frame else orders[1],
        groups=2,
        per_frame=per_frame,
        eps=1e-6,
        factor=channels**0.5,
        activation="silu" * activated,
        doubles_space=doubles_space,
        doubles_time=doubles_time,
        padding=padding,
        space_mode=modes[0],
        time_mode=modes[1],
        out_axes=orders[2],
        tail=0 if doubles_space else seed % (shape[2] + padding[4] + 1),
    )
    assert_agree(lambda: run(call))


@pytest.mark.parametrize("order", [PLANAR, LAST], ids=["planar", "channels last"])
@pytest.mark.parametrize("channels", [24, 96, 384])
@pytest.mark.each_triton
def test_wans_chain_matches_torch(device, dtype, order, channels):
    make = maker(device, dtype)
    x, skip, history = (make(1, channels, frames, 4, 16) for frames in (2, 2, 1))
    bias, gamma, scale = make(channels), make(channels), channels**0.5

    def eager():
        total = axes.arranged(x + wide(bias) + skip, order)
        y = F.silu(F.normalize(total.float(), dim=1).to(dtype) * scale * wide(gamma) + 0.0)
        frames = torch.cat([history, y], 2)
        return total, frames, F.pad(frames, (1, 1, 1, 1, 1, 0))

    stages = {"norm": "unit", "norm_axes": order, "eps": 1e-12, "factor": scale}
    stages |= {"activation": "silu", "padding": (1, 1, 1, 1, 2, 0), "out_axes": LAST, "tail": 3}
    call = ChannelCall(
        axes.arranged(x, LAST), bias, skip, None, gamma, None, history, True, **stages
    )
    assert_agree(lambda: run(call), eager)


@pytest.mark.parametrize("scale", [0.0, 1e-42, 1e-30, 1e-18, 1.0, 1e18, 1e30])
@pytest.mark.parametrize("eps", [0.0, 1e-6])
def test_the_division_is_exact_at_every_scale(device, scale, eps):
    x = torch.randn(2, 32, 4, 32, device=device)
    x[0] *= scale
    x[1, ::3] *= scale
    assert_agree(lambda: run(ChannelCall(x, norm="rms", eps=eps)))


def test_doubling_is_nearest_upsampling_that_keeps_the_first_frame_single(device):
    x = maker(device, torch.float32)(1, 3, 3, 2, 5)
    call = ChannelCall(x, doubles_space=True, doubles_time=True)
    assert_agree(lambda: run(call), lambda: F.interpolate(x, scale_factor=2.0)[:, :, 1:])


@pytest.mark.parametrize("element", [torch.bfloat16, torch.float16])
def test_bytes_of_all_values_from_0_to_1_are_numpys(device, element):
    top = torch.ones((), dtype=element).view(torch.int16).item()
    x = torch.arange(top + 1, dtype=torch.int16).view(element).view(1, 1, 1, -1)
    due = torch.from_numpy((x.float().numpy() * 255).round().astype("uint8"))
    assert_agree(lambda: run(ChannelCall(x.to(device), activation="byte")), lambda: due)


def test_pytorch_normalises_if_the_self_check_fails(device, auto_has_kernels, monkeypatch):
    monkeypatch.setattr(position_norms, "_PROBE_POSITIONS", 128)
    make = maker(device, torch.bfloat16)
    stages = {"norm": "rms", "activation": "silu", "tail": 1}
    call = ChannelCall(make(1, 8, 2, 8, 8), make(8), keeps_sum=True, **stages)
    with as_on_gpu(), counting() as tally:
        assert_same_bits(run(call), call.reference())
        assert (tally.fused, tally.reasons) == (1, {})
        monkeypatch.setattr(position_norms, "has_pytorch_squares", lambda *_: False)
        call = call._replace(eps=0.5)
        assert_same_bits(run(call), call.reference())
    assert tally.fused > 1
    assert ["norm over 8 channels differs" in reason for reason in tally.reasons] == [True]


@pytest.mark.parametrize("kind", ["unit", "rms", "rsqrt"])
def test_pytorch_only_adds_up_more_than_1020_planar_channels(device, dtype, kind):
    make, shape = maker(device, dtype), (1, 1152, 2, 16, 18)
    x, residual = (axes.arranged(make(*shape), LAST) for _ in range(2))
    x[..., 0, 0] = residual[..., 0, 0] = 0
    stages = {"norm": kind, "norm_axes": PLANAR, "eps": 1e-12, "activation": "silu"}
    stages |= {"weight": None if kind == "rms" else make(1152), "padding": (1, 1, 1, 1, 2, 0)}
    call = ChannelCall(x, None, residual, keeps_sum=True, out_axes=LAST, tail=2, **stages)
    with as_on_gpu(), counting() as tally:
        assert_same_bits(on_kernel(lambda: run(call)), call.reference())
    assert tally.fused == 2
    assert ["so it does the sum" in reason for reason in tally.reasons] == [True]


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["unit", "rms", "rsqrt"])
@pytest.mark.parametrize("order", [PLANAR, LAST, BY_FRAME])
def test_sums_of_squares_are_pytorchs(kind, dtype, order):
    for channels in (16, 96, 160, 384, 640, 1024):
        for positions in ((2, 30, 52), (1, 45, 78), (3, 15, 27), (1, 4, 6)):
            shape = (1, channels, *positions)
            stage, _ = position_norms.plan_position_norm(kind, shape, order, dtype)
            assert stage or channels > 1020 or positions == (1, 4, 6)
            assert not stage or position_norms.has_pytorch_squares(
                torch.device("cuda"), stage, dtype, shape, order
            ), shape


@pytest.mark.gpu
def test_past_two_billion_elements():
    x = torch.randn(1, 64, 3, 1700, 1700, device="cuda", dtype=torch.bfloat16)
    call = ChannelCall(x, doubles_space=True, padding=(1, 1, 1, 1, 0, 0), out_axes=LAST)
    (y,) = on_kernel(lambda: run(call))
    assert y.numel() > 2**31
    assert_same_bits(y[:, :, -1:], call._replace(x=x[:, :, -1:]).reference())
    (planar,) = on_kernel(lambda: run(ChannelCall(y, activation="silu", out_axes=PLANAR)))
    assert_same_bits(planar[:, -2:], F.silu(y[:, -2:]))


@pytest.mark.parametrize("shape", [(1, 4, 1, 2, 3), (1, 16, 2, 1, 1), (1, 4, 3, 1)])
def test_a_tiny_map_is_checked_on_a_larger_one(device, shape, auto_has_kernels):
    x = maker(device, torch.bfloat16)(*shape)
    with counting() as tally:
        (y,) = run(ChannelCall(x, out_axes=axes.channels_last(len(shape))))
    assert_same_bits(y, x)
    assert (tally.fused, tally.reasons) == (1, {})
