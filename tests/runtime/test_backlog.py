"""A first step goes on while its kernels compile, and leaves nothing for the second to do."""

import contextlib
import copy
import functools
import threading
from types import SimpleNamespace

import pytest
import torch

from ditfuse.models.vae.convolution import keeps_its_bits
from ditfuse.ops.norm import Norm
from ditfuse.ops.row.call import RowCall
from ditfuse.ops.row.modulate import modulate
from ditfuse.patching.patcher import patch
from ditfuse.patching.reporting import report
from ditfuse.runtime import backlog, choice, selfcheck
from ditfuse.runtime.backlog import compiling_side_by_side
from ditfuse.runtime.step import counting, current_step
from ditfuse.samples.autoencoders import AUTOENCODERS, noise
from ditfuse.samples.denoisers import SAMPLES
from tests.support.bits import as_on_gpu, assert_same_bits
from tests.support.tensors import maker

pytestmark = pytest.mark.usefixtures("auto_has_kernels")


@pytest.fixture(autouse=True)
def _patient(monkeypatch):
    monkeypatch.setattr(backlog, "PATIENCE", 3)
    with torch.no_grad(), as_on_gpu():
        yield


@pytest.fixture
def x(device):
    return maker(device, torch.bfloat16)(4, 128)


@pytest.fixture
def in_a_step(x):
    """The step's first op has run, which waits for its kernel."""
    with counting() as tally, compiling_side_by_side():
        modulate(x, None, x)
        assert tally.fused == 1
        yield tally


def test_kernels_are_built_at_the_same_time(x, in_a_step, monkeypatch):
    meeting, met = threading.Barrier(3, timeout=30), []
    monkeypatch.setattr(choice, "build_jobs", lambda *_: [lambda: met.append(meeting.wait())])
    modulate(x, x)
    modulate(x, x, norm=Norm("layer"))  # With the kernel of its probe.
    current_step().backlog.finish()
    assert sorted(met) == [0, 1, 2]


def test_pytorch_computes_a_few_calls_uncounted_and_then_the_kernel_does(x, in_a_step):
    counts = []
    for _ in range(5):
        assert_same_bits(modulate(x, x), x * (1 + x))
        counts.append(in_a_step.fused)
    assert (counts, in_a_step.reasons) == ([1, 1, 1, 2, 3], {})


def test_a_waiting_check_holds_no_memory(x, in_a_step):
    modulate(x, x)
    (check,) = current_step().backlog._checks.values()
    assert [storage.nbytes() for storage, _ in check._sizes] == [0, 0, 0]


def test_a_call_waits_if_only_its_kernel_fits_in_memory(x, in_a_step, monkeypatch):
    reference, stream = RowCall.reference, x.clone()

    def greedy(call):
        if call[0] is stream:
            raise torch.OutOfMemoryError
        return reference(call)

    monkeypatch.setattr(RowCall, "reference", greedy)
    modulate(stream, x, out=stream)
    assert_same_bits(stream, x * (1 + x))
    assert (in_a_step.fused, in_a_step.reasons) == (2, {})


def test_a_wrong_kernel_is_found_when_the_step_ends(x, monkeypatch):
    with counting() as tally:
        with compiling_side_by_side():
            modulate(x, None, x), modulate(x, x)
            monkeypatch.setattr(selfcheck, "same_bits", lambda a, b: False)
        monkeypatch.setattr(selfcheck, "trial", SimpleNamespace(ELEMENTS=0, elements=len))
        assert_same_bits(modulate(x, x), x * (1 + x))
    assert tally.fused == 1 and "differs from this PyTorch's" in next(iter(tally.reasons))


def test_an_interrupted_step_leaves_no_thread_and_no_unchecked_kernel(x, monkeypatch):
    monkeypatch.setattr(choice, "build_jobs", lambda *_: [lambda: None])
    threads = threading.active_count()
    with counting(), contextlib.suppress(KeyboardInterrupt), compiling_side_by_side():
        modulate(x, None, x), modulate(x, x)
        raise KeyboardInterrupt
    assert (threading.active_count(), len(selfcheck.tried.verdicts)) == (threads, 1)
    modulate(x, x)
    assert len(selfcheck.tried.verdicts) == 2


def _denoising(name, device):
    sample = SAMPLES[name].small()
    model = sample.model(torch.bfloat16, device)
    inputs = sample.inputs(model, torch.bfloat16, device)
    return model, lambda model: model(**inputs)


def _decoding(name, device):
    sample = AUTOENCODERS[name].small()
    latents = noise(sample.latent_shape, torch.bfloat16, device)
    return sample.model(torch.bfloat16, device), lambda vae: vae.decode(latents, return_dict=False)


def _models(build, names, kind):
    return [
        pytest.param(
            functools.partial(build, name),
            id=f"{kind} {name}",
            marks=[] if (kind, name) == ("denoiser", "flux2") else [pytest.mark.gpu],
        )
        for name in names
    ]


@pytest.mark.parametrize(
    "build", _models(_denoising, SAMPLES, "denoiser") + _models(_decoding, AUTOENCODERS, "VAE")
)
def test_a_first_step_has_stocks_bits_and_checks_every_kernel(build, device, monkeypatch):
    stock, call = build(device)
    twin, expected = patch(copy.deepcopy(stock)), call(stock)
    assert_same_bits(call(twin), expected)
    first, checked = report(twin).fused, dict(selfcheck.tried.verdicts)
    assert_same_bits(call(twin), expected)
    assert 0 < first < report(twin).fused - first and report(twin).reasons == {}
    # A convolution that has to keep stock's layout gets a kernel for that in the second step.
    if all(verdict.same for verdict in keeps_its_bits.verdicts.values()):
        assert selfcheck.tried.verdicts == checked
