import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from ditfuse.ops.low_rank import call as low_rank
from ditfuse.ops.low_rank.backward import LOW_RANK_BACKWARD, LowRankBackward, has_pytorch_product
from ditfuse.ops.low_rank.call import LOW_RANK, SINGLE_TILES, STRIPS, LowRankCall
from ditfuse.runtime.choice import backend
from ditfuse.runtime.evidence import rounds
from ditfuse.runtime.step import counting
from tests.support.bits import as_on_gpu, assert_agree, assert_same_bits, on_kernel
from tests.support.libraries import DIFFERENCES
from tests.support.switches import matmul, switched
from tests.support.tensors import DTYPES, SEEDS, maker


def eager(x, down, up, ranks, scalings):
    for own_down, own_up, scaling in zip(down.split(ranks, -1), up.split(ranks, -1), scalings):
        x = x + F.linear(own_down.contiguous(), own_up.contiguous()) * scaling
    return x


def operands(make, rows, columns, ranks):
    scalings = tuple(0.3 + 0.4 * place for place in range(len(ranks)))
    return make(*rows, columns), make(*rows, sum(ranks)), make(columns, sum(ranks)), ranks, scalings


@given(
    rows=st.sampled_from([(1,), (2, 8), (70,)]),
    columns=st.sampled_from([5, 64, 136]),
    ranks=st.lists(st.sampled_from([1, 4, 16, 40]), min_size=1, max_size=5).map(tuple),
    element=DTYPES,
    seed=SEEDS,
)
@pytest.mark.each_triton
def test_any_shape(device, rows, columns, ranks, element, seed):
    """With quarters as factors, every order of addition has the same result."""
    torch.manual_seed(seed)
    x, down, up, *rest = operands(maker(device, element), rows, columns, ranks)
    call = x, (down * 4).round() / 4, (up * 4).round() / 4, *rest
    assert_agree(lambda: LOW_RANK(LowRankCall(*call), (None,)), lambda: eager(*call))


@pytest.mark.each_triton
@pytest.mark.parametrize("rows", [513, 1100, 4161])
def test_several_adapters_in_place_on_strips_of_many_tiles(device, rows):
    """The last strip has a tile with few rows, and may have tiles with none."""
    x, down, up, *rest = operands(maker(device, torch.bfloat16), (rows,), 72, (4, 40, 16))
    call = LowRankCall(x, (down * 4).round() / 4, (up * 4).round() / 4, *rest)
    due = eager(*call[:5])
    on_kernel(lambda: LOW_RANK(call, (x,)))
    assert call.tiling == STRIPS
    assert_same_bits(x, due)


@pytest.mark.parametrize("rows", [(1,), (70,)])
@pytest.mark.parametrize("rounds", [False, True], ids=["as numbers", "as tensors"])
def test_scalings_from_memory(device, rows, rounds):
    x, down, up, ranks, scalings = operands(maker(device, torch.bfloat16), rows, 136, (4, 40))
    call = x, (down * 4).round() / 4, (up * 4).round() / 4, ranks
    factors = torch.tensor(scalings, device=device).repeat_interleave(2)[::2]
    due = factors.bfloat16().tolist() if rounds else scalings
    from_memory = LowRankCall(*call, (1.0, 1.0), factors, rounds)
    assert_agree(lambda: LOW_RANK(from_memory, (None,)), lambda: eager(*call, due))


def test_pytorch_multiplies_where_its_order_differs(device, auto_has_kernels, monkeypatch):
    make = maker(device, torch.bfloat16)
    with as_on_gpu(), counting() as tally:
        call = operands(make, (64,), 128, (32, 16))
        assert_same_bits(LOW_RANK(LowRankCall(*call), (None,)), eager(*call))
        assert (tally.fused, tally.reasons) == (1, {})
        linear = F.linear
        monkeypatch.setattr(
            F, "linear", lambda x, w: linear(x[..., :8], w[:, :8]) + linear(x[..., 8:], w[:, 8:])
        )
        call = operands(make, (65,), 128, (32,))
        due = eager(*call)
        assert_same_bits(LOW_RANK(LowRankCall(*call), call[:1]), due)
    assert ["product of rank 32 differs" in reason for reason in tally.reasons] == [True]


@pytest.mark.usefixtures("no_verdicts")
@pytest.mark.parametrize("rank", [4, 32])
@pytest.mark.parametrize(
    "difference", ["another order", "another order in fp16", "ties of bf16 results"]
)
def test_the_probe_fails_on_a_library_that_differs_in_one_way(
    device, difference, rank, monkeypatch
):
    element, usual, other = DIFFERENCES[difference]
    y, library = torch.empty(0, device=device), [usual]

    def bind(launch, device):
        """In place of the kernel, so that the two differ in nothing else."""
        return lambda addresses: call[0].copy_(usual.linear(*call[1:3]))

    call = []
    monkeypatch.setattr(low_rank, "_launch", lambda own, *_: call.__setitem__(slice(None), own))
    monkeypatch.setattr(low_rank.choice, "bind", bind)
    monkeypatch.setattr(F, "linear", lambda *factors: library[0].linear(*factors))
    assert low_rank.has_pytorch_product.anew(y.device, 16, 8, rank, element, SINGLE_TILES)
    library[0] = other
    assert not low_rank.has_pytorch_product.anew(y.device, 16, 8, rank, element, SINGLE_TILES)


def test_a_setting_of_the_products_is_seen_by_the_next_call(device, auto_has_kernels, monkeypatch):
    call, linear = operands(maker(device, torch.float16), (64,), 128, (32,)), F.linear
    with as_on_gpu():
        (before,) = LOW_RANK(LowRankCall(*call), (None,))
    if device == "cpu":
        monkeypatch.setattr(
            F, "linear", lambda x, w: sum(map(linear, x.chunk(2, 1), w.chunk(2, 1)))
        )
    with as_on_gpu(), switched(matmul, "allow_fp16_accumulation"):
        assert_same_bits(LOW_RANK(LowRankCall(*call), (None,)), due := eager(*call))
    assert not torch.equal(before, due)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("rank", "tiling"),
    [
        *((rank, SINGLE_TILES) for rank in (4, 16, 32, 64, 128, 256)),
        *((rank, STRIPS) for rank in (4, 16, 32, 64)),
    ],
)
def test_the_usual_products_are_pytorchs(rank, tiling):
    shapes = [(4608, 27648), (4096, 3072), (512, 3072), (77, 18432), (32760, 1536)]
    for dtype in (torch.bfloat16, torch.float16):
        device = torch.device("cuda", 0)
        assert [
            s for s in shapes if not low_rank.has_pytorch_product(device, *s, rank, dtype, tiling)
        ] == []


def as_autograd(dbase, dlow, down, earlier, dtype):
    """What x gets from its later uses, then from an adapter, then from the adapter's base."""
    x = torch.zeros(dbase.shape, dtype=dtype, device=dbase.device, requires_grad=True)
    with torch.enable_grad():
        uses = [x.to(dbase.dtype).clone(), F.linear(x.to(down.dtype), down), x.clone()]
    gradients = [own for own in (dbase, dlow, earlier) if own is not None]
    return torch.autograd.grad(uses[: len(gradients)], x, gradients)


@given(
    rows=st.sampled_from([1, 16, 70]),
    columns=st.sampled_from([5, 64, 136]),
    rank=st.sampled_from([1, 4, 16, 40]),
    element=DTYPES,
    is_wide=st.booleans(),
    has_earlier=st.booleans(),
    seed=SEEDS,
)
@pytest.mark.each_triton
def test_the_inputs_gradient(device, rows, columns, rank, element, is_wide, has_earlier, seed):
    torch.manual_seed(seed)
    make, dtype = maker(device, element), torch.float32 if is_wide else element
    dlow, down = ((own * 4).round() / 4 for own in (make(rows, rank), make(rank, columns)))
    earlier = maker(device, dtype)(rows, columns) if has_earlier else None
    call = LowRankBackward(make(rows, columns), dlow, down, earlier, dtype)
    with as_on_gpu(), backend("triton"), counting() as tally:
        assert_same_bits(LOW_RANK_BACKWARD(call, (None,)), as_autograd(*call))
    assert tally.fused == (element != torch.float32 and rows > 1 and bool(rounds(rows * columns)))


def test_pytorch_takes_the_gradient_where_its_order_differs(device, auto_has_kernels, monkeypatch):
    make, mm = maker(device, torch.bfloat16), torch.Tensor.mm
    call = LowRankBackward(make(66, 128), make(66, 32), make(32, 128))
    monkeypatch.setattr(torch.Tensor, "mm", lambda a, b: sum(map(mm, a.chunk(2, 1), b.chunk(2))))
    with as_on_gpu(), counting() as tally:
        assert_same_bits(LOW_RANK_BACKWARD(call, (None,)), [call.dlow.mm(call.down) + call.dbase])
    assert ["product of rank 32 differs" in reason for reason in tally.reasons] == [True]


@pytest.mark.parametrize("name", ["down", "up", "factors"])
def test_an_operand_of_another_shape_or_dtype_is_refused(device, name):
    factors = torch.ones(2, device=device)
    call = LowRankCall(*operands(maker(device, torch.bfloat16), (16,), 64, (4, 8)), factors)
    with pytest.raises(ValueError, match=f"{name} has shape"):
        LOW_RANK(call._replace(**{name: getattr(call, name)[1:]}), (None,))
    with pytest.raises(TypeError, match=f"{name} has dtype torch.float16"):
        LOW_RANK(call._replace(**{name: getattr(call, name).half()}), (None,))


def test_a_gradient_of_another_shape_is_refused(device):
    make = maker(device, torch.bfloat16)
    call = LowRankBackward(make(16, 64), make(16, 4), make(4, 64), make(8, 64))
    with pytest.raises(ValueError, match=r"earlier has shape \[8, 64\]; expected \[16, 64\]"):
        LOW_RANK_BACKWARD(call, (None,))


@pytest.mark.parametrize("name", ["dlow", "down", "earlier"])
def test_a_gradient_of_another_dtype_is_refused(device, name):
    make = maker(device, torch.bfloat16)
    call = LowRankBackward(make(16, 64), make(16, 4), make(4, 64), make(16, 64))
    with pytest.raises(TypeError, match=f"{name} has dtype torch.float16; expected torch.bfloat16"):
        LOW_RANK_BACKWARD(call._replace(**{name: getattr(call, name).half()}), (None,))


@pytest.mark.gpu
@pytest.mark.parametrize("rank", [4, 16, 32, 64, 128])
def test_the_usual_transposed_products_are_pytorchs(rank):
    shapes = [(4608, 15360), (4096, 3072), (512, 3072), (77, 2048), (32760, 1536)]
    for dtype in (torch.bfloat16, torch.float16):
        device = torch.device("cuda", 0)
        assert [s for s in shapes if not has_pytorch_product(device, *s, rank, dtype)] == []
