"""The experiment that lets a convolution be fed channels-last."""

import contextlib
import copy
import dataclasses
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

from ditfuse.models.vae import layers
from ditfuse.models.vae.convolution import ALIGNMENT, Convolution, keeps_its_bits
from ditfuse.models.vae.maps import Map
from ditfuse.patching.patcher import patch
from ditfuse.patching.reporting import report
from ditfuse.runtime import memory
from ditfuse.runtime.choice import backend
from ditfuse.runtime.evidence import Noise, same_bits
from ditfuse.samples.autoencoders import AUTOENCODERS, noise
from tests.models.vae.contract import Pair, run
from tests.support.bits import assert_same_bits
from tests.support.libraries import DIFFERENCES, USUAL, Library
from tests.support.memory import memory_cap
from tests.support.tensors import laid_out

pytestmark = pytest.mark.usefixtures("no_verdicts")


def in_a_new_thread(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


@pytest.fixture(autouse=True)
def _every_map_is_large(monkeypatch):
    monkeypatch.setattr(layers, "LARGE", 0)


@pytest.fixture
def library(monkeypatch):
    """`library.planar` and `library.last` compute each layout, and `library.fed` lists them."""

    def conv2d(x, *rest):
        conv2d.fed.append("planar" if x.is_contiguous() else "last")
        return getattr(conv2d, conv2d.fed[-1]).conv2d(x, *rest)

    conv2d.planar, conv2d.last, conv2d.fed = USUAL, USUAL, []
    monkeypatch.setattr(F, "conv2d", conv2d)
    return conv2d


def operands(dtype=torch.bfloat16, shape=(1, 6, 5, 6), outputs=4, size=3):
    weight, bias = torch.randn(outputs, shape[1], size, size), torch.randn(outputs)
    options = (1, 1), (size // 2, size // 2), (1, 1)
    return torch.randn(shape).to(dtype), Convolution(weight.to(dtype), bias.to(dtype), *options)


def convolved(x, convolution):
    with backend("torch"):
        (y := Map(x)).convolve(convolution)
        return y.tensor()


SIZES = {
    "a few positions": ((1, 6, 5, 6), 4, 3),
    "one output": ((1, 5, 16, 24), 1, 3),
    "a short sum": ((2, 8, 6, 6), 8, 1),
}


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("difference", DIFFERENCES)
def test_it_fails_on_a_library_that_differs_in_one_way(library, difference, size):
    dtype, library.planar, library.last = DIFFERENCES[difference]
    x, convolution = operands(dtype, *SIZES[size])
    assert not convolution.first(x).same
    assert_same_bits(convolved(x, convolution), convolution(x))
    keeps_its_bits.verdicts.clear()
    library.planar = library.last
    assert convolution.first(x).same


@pytest.mark.parametrize(("outputs", "spare"), [(5, 3), (12, 4), (4, 0), (8, 0)])
def test_spare_outputs_that_bring_stocks_order_back(monkeypatch, outputs, spare):
    """They must be fewer than the real ones."""
    fed = []

    def conv2d(x, weight, *rest):
        fed.append((x.is_contiguous(), len(weight)))
        is_usual = x.is_contiguous() or len(weight) > outputs
        return Library(backwards=not is_usual).conv2d(x, weight, *rest)

    monkeypatch.setattr(F, "conv2d", conv2d)
    monkeypatch.setattr("ditfuse.models.vae.convolution.TILE", 8)
    x, convolution = operands(outputs=outputs)
    y = convolved(x, convolution)
    assert fed[-1] == (not spare, outputs + spare)
    assert_same_bits(y, convolution(x))


def test_spare_outputs_that_do_not_help(library, monkeypatch):
    monkeypatch.setattr("ditfuse.models.vae.convolution.TILE", 8)
    library.last = Library(backwards=True)
    x, convolution = operands(outputs=5)
    assert not convolution.first(x).same


_QUICK = ("kl", "qwen-image-2.1")


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[] if name in _QUICK else pytest.mark.slow) for name in AUTOENCODERS],
)
def test_every_stage_reads_a_result_with_spare_outputs(name, device, monkeypatch):
    """The library is kept from seeing them, since it might take another order."""
    without_bias = Convolution.without_bias

    def amid_others(convolution, x, spare):
        y = without_bias(convolution, x, spare).movedim(1, -1)
        return F.pad(y, (0, 8), value=torch.nan)[..., :-8].movedim(-1, 1)

    monkeypatch.setattr(Convolution, "without_bias", amid_others)
    Pair(AUTOENCODERS[name].small(), device).assert_same()


def test_a_map_too_small_for_a_verdict_keeps_stocks_layout(library):
    x, convolution = operands(shape=(1, 6, 1, 3))
    convolved(x, convolution), convolved(x, convolution)
    assert set(library.fed) == {"planar"}


def test_each_thread_and_each_setting_has_its_own_verdict(library):
    x, convolution = operands()
    convolved(x, convolution)
    assert library.fed[-1] == "last"
    library.last = DIFFERENCES["ties of bf16 results"][2]
    in_a_new_thread(lambda: convolved(x, convolution))
    assert library.fed[-1] == "planar"
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        convolved(x, convolution)
    assert library.fed[-1] == "planar"


def test_without_room_only_stocks_convolution_runs_and_nothing_is_kept(library, monkeypatch):
    x, convolution = operands()
    with monkeypatch.context() as short:
        short.setattr(memory, "has_room", lambda device, nbytes: nbytes <= 4 * x.nbytes)
        convolved(x, convolution)
    assert (library.fed, keeps_its_bits.verdicts) == (["planar"], {})
    convolved(x, convolution)
    assert library.fed[-1] == "last"


def test_a_shortage_ends_all_verdicts(library, monkeypatch):
    x, convolution = operands()
    convolved(x, convolution)
    library.last = DIFFERENCES["ties of bf16 results"][2]
    monkeypatch.setattr(memory, "shortages", lambda device: 1)
    convolved(x, convolution)
    assert library.fed[-1] == "planar"


def test_a_misaligned_input_is_left_as_it_lies(library):
    x, convolution = operands()
    convolved(x, convolution)
    convolved(torch.cat([x.new_zeros(8), x.flatten()])[8:].view(x.shape), convolution)
    assert library.fed[-1] == "planar"


@pytest.mark.parametrize("name", ["qwen-image", "wan", "hunyuan-video", "minimax-h3"])
def test_a_misaligned_input_is_aligned_where_stock_pads_it_by_nothing(name, device, monkeypatch):
    pair, seen = Pair(AUTOENCODERS[name].small(), device, torch.float32), []
    z = laid_out(pair.inputs["decode"], "offset")

    def first_alignment(x, *rest):
        seen.append(x.data_ptr() % ALIGNMENT)
        raise InterruptedError

    with monkeypatch.context() as watching:
        watching.setattr(F, "conv3d", first_alignment)
        for vae in (pair.stock, pair.twin):
            with pytest.raises(InterruptedError):
                run(vae, "decode", z)
    assert z.data_ptr() % ALIGNMENT and seen[0] == seen[1]
    if device == "cuda":
        assert_same_bits(*(run(vae, "decode", z) for vae in (pair.twin, pair.stock)))


@pytest.mark.gpu
@pytest.mark.parametrize("on_ties", [False, True])
@pytest.mark.parametrize("name", ["wan", "minimax-h3"])
def test_a_narrow_fp32_vae_whose_tf32_ties_show(name, on_ties):
    sample = AUTOENCODERS[name].small()
    if name == "wan":
        narrow = {"base_dim": 12, "dim_mult": [1, 2, 4, 4], "num_res_blocks": 1}
        shapes = {"latent_shape": (16, 2, 2, 4), "pixel_shape": (3, 5, 16, 32)}
        sample = dataclasses.replace(sample, config=narrow, **shapes)

    def move_to_ties(vae):
        for weight in vae.parameters() if on_ties else ():
            weight.data = Noise(weight.device).on_ties(weight.data)

    pair = Pair(sample, "cuda", torch.float32, batch=2, feature=move_to_ties)
    pair.assert_same(), pair.assert_same()


def test_a_narrow_fp32_vae_on_a_cpus_own_convolutions():
    stock = AUTOENCODERS["qwen-image"].small().model(torch.float32, "cpu")
    z, twin = noise((4, 1, 1, 3), torch.float32, "cpu"), patch(copy.deepcopy(stock))
    with torch.no_grad(), backend("torch"):
        assert_same_bits(twin.decode(z).sample, stock.decode(z).sample)
    assert keeps_its_bits.verdicts


@pytest.mark.gpu
def test_cudnns_benchmark_in_one_new_thread_after_another():
    sample = dataclasses.replace(AUTOENCODERS["kl"], latent_shape=(16, 16, 16))
    pair = Pair(sample, "cuda", torch.float16)
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        for _ in range(4):
            in_a_new_thread(lambda: pair.assert_same("decode", "decode"))


@pytest.mark.gpu
@pytest.mark.parametrize("element", [torch.bfloat16, torch.float32], ids=["bf16", "fp32"])
def test_a_first_call_under_a_cap_at_which_stock_has_its_usual_bits(element):
    pair = Pair(dataclasses.replace(AUTOENCODERS["kl"], latent_shape=(16, 64, 64)), "cuda", element)
    z, device = pair.inputs["decode"], torch.device("cuda", torch.cuda.current_device())
    usual = run(pair.stock, "decode", z)
    run(pair.twin, "decode", z)  # It compiles the kernels.

    def capped(vae, room):
        """Whether it has the usual bits, and stock has them afterwards. Each thread starts anew."""
        try:
            with memory_cap(room):
                y = run(vae, "decode", z)
        except RuntimeError:
            return False
        later = (run(model, "decode", z) for model in (vae, pair.stock))
        return all(same_bits(own, usual) for own in (y, *later))

    shortages, tight = memory.shortages(device), []
    largest = 256 * 512 * 512 * element.itemsize
    for room in (largest * halves // 2 for halves in range(6, 24)):
        if len(tight) < 3 and in_a_new_thread(lambda room=room: capped(pair.stock, room)):
            tight.append(in_a_new_thread(lambda room=room: capped(pair.twin, room)))
    assert tight == [True] * 3 and report(pair.twin).fused > 0
    assert memory.shortages(device) > shortages  # The lowest caps were too low for stock.


@pytest.mark.gpu
def test_a_passing_shortage_that_changes_stocks_algorithm_for_good():
    """Another process can cause one. MiniMax-H3's fp32 encoder needs large workspaces."""
    sample = AUTOENCODERS["minimax-h3"]
    shallow = sample.config | {"decoder_num_layers": 1}
    pair = Pair(dataclasses.replace(sample, config=shallow, pixel_shape=(3, 17, 128, 128)), "cuda")
    x = pair.inputs["encode"]

    def changes_stock(room):
        pair.assert_same("encode")
        usual = run(pair.stock, "encode", x)
        with contextlib.suppress(RuntimeError), memory_cap(room):
            run(pair.stock, "encode", x)
        pair.assert_same("encode")
        return not same_bits(run(pair.stock, "encode", x), usual)

    largest = 128 * x[0, 0].numel() * 4
    rooms = (largest * halves // 2 for halves in range(14, 5, -1))
    assert any(in_a_new_thread(lambda room=room: changes_stock(room)) for room in rooms)
