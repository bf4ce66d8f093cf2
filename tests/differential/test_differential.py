"""Patched against stock, on parts, calls and PyTorch settings that are drawn from a seed.

A GPU runs them as a user's does, first steps and replay included. A CPU runs the recipes on the
ops' references and its own convolutions. `CASES` says how many, each of 8 compared calls.
"""

import contextlib
import os
import random
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from ditfuse.models.parts import norms
from ditfuse.models.vae import layers
from ditfuse.patching.patcher import patch
from ditfuse.patching.record import RECORD
from ditfuse.patching.reporting import report
from ditfuse.runtime.choice import backend
from tests.differential.parts import KINDS
from tests.models.rig import tensors_of
from tests.support.bits import assert_same_bits
from tests.support.cuda_autocast import cudas_autocast
from tests.support.switches import cudnn, matmul, switched
from tests.support.tensors import real_strides

CASES = int(os.environ.get("CASES", "21"))
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
REPEATS = (3, 2, 3)
"""How often each of a case's calls is made. The third time, it may be replayed."""

SETTINGS = {
    "no TF32 in convolutions": (cudnn, "allow_tf32", False),
    "TF32 in products": (matmul, "allow_tf32", True),
    "fp16 accumulation": (matmul, "allow_fp16_accumulation", True),
    "no reduced bf16 sums": (matmul, "allow_bf16_reduced_precision_reduction", False),
    "cuDNN's benchmark": (cudnn, "benchmark", True),
    "cuDNN's deterministic kernels": (cudnn, "deterministic", True),
    "no cuDNN": (cudnn, "enabled", False),
    "math attention": lambda: sdpa_kernel(SDPBackend.MATH),
    "inference mode": torch.inference_mode,
    "autocast to bf16": lambda: cudas_autocast(DEVICE, torch.bfloat16),
    "autocast to fp16": lambda: cudas_autocast(DEVICE, torch.float16),
}


@contextlib.contextmanager
def applied(names, device):
    with contextlib.ExitStack() as stack:
        stack.enter_context(backend("auto" if device == "cuda" else "torch"))
        stack.enter_context(torch.no_grad())
        for setting in map(SETTINGS.get, names):
            stack.enter_context(setting() if callable(setting) else switched(*setting))
        yield


def accepted_part(kind, chance, device):
    """A part and its calls. Stock refuses some widths and sizes."""
    for _ in range(10):
        part, calls = kind(chance, device), []
        with contextlib.suppress(ValueError):
            stock = part.build()
            for _ in range(3 * len(REPEATS)):
                with contextlib.suppress(RuntimeError, ValueError), applied([], device):
                    description, call = part.draw_call(stock)
                    if all(y.isfinite().all() for y in tensors_of(call(stock))):
                        calls.append((description, call))
                if len(calls) == len(REPEATS):
                    return part, stock, calls
    pytest.fail("stock accepted too few draws")


@pytest.mark.parametrize("seed", range(CASES))
def test_patched_has_stocks_bits_and_strides(device, seed, monkeypatch):
    monkeypatch.setattr(layers, "LARGE", random.Random(-seed).choice([0, 2**12, layers.LARGE]))
    monkeypatch.setattr(norms, "SMALL", random.Random(~seed).choice([0, norms.SMALL]))
    chance = random.Random(seed)
    torch.manual_seed(seed)
    part, stock, calls = accepted_part(KINDS[seed % len(KINDS)], chance, device)
    twin = patch(part.build(), graphs=chance.random() < 0.5)

    def compare(call, names, repeats):
        with applied(names, device):
            for _ in range(repeats):
                try:
                    got = tensors_of(call(twin))
                except RuntimeError as error:  # As FP8 does with a bias that autocast has not cast.
                    with pytest.raises(RuntimeError, match=re.escape(str(error))):
                        call(stock)
                    continue
                due = tensors_of(call(stock))
                assert_same_bits(got, due)
                assert [*map(real_strides, got)] == [*map(real_strides, due)]

    print(part.title)
    calls[2] = chance.choice(calls[::2])  # A verdict on the first call may meet other settings.
    for (description, call), repeats in zip(calls, REPEATS):
        names, own_thread = (
            chance.sample([*SETTINGS], chance.choice([0, 1, 2])),
            chance.random() < 0.3,
        )
        print(description, names, "in a new thread" * own_thread)
        if own_thread:
            with ThreadPoolExecutor(1) as pool:
                pool.submit(compare, call, names, repeats).result()
        else:
            compare(call, names, repeats)
    counts = report(twin)
    if device != "cuda":
        assert any("'torch'" in reason for reason in counts.reasons)
    elif not counts.fused:  # Only the recipes of small blocks may find that no kernel pays.
        assert norms.SMALL and any(RECORD in vars(module) for module in twin.modules())
    assert not any("kernel differs" in reason for reason in counts.reasons), counts.reasons
