"""Loading a kernel: from two threads, interrupted, or from a damaged cache."""

import functools
import subprocess
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from ditfuse.ops.activation import ActivationCall
from ditfuse.ops.row.modulate import modulate
from ditfuse.runtime import choice, compiler, errors
from ditfuse.runtime.choice import backend
from ditfuse.runtime.step import counting


class SlowKernel:
    """Loads as Triton's kernels do: the launcher is set some time before the function."""

    packed_metadata, kernel = None, bytes(64)

    def __init__(self, launches, interruptions):
        self.run = self.function = None
        self._launches, self._interruptions = launches, interruptions

    def _init_handles(self):
        self.run = lambda *arguments: self._launches.append(arguments[4])
        if self._interruptions:
            raise self._interruptions.pop()
        time.sleep(0.05)
        self.function = id(self)


@pytest.fixture
def driver(monkeypatch):
    """The compiler's side of a launch, with no GPU behind it."""
    seen = SimpleNamespace(launches=[], interruptions=[])
    monkeypatch.setattr(compiler, "build", lambda *_: SlowKernel(seen.launches, seen.interruptions))
    monkeypatch.setattr(
        compiler, "loaded_kernel", functools.cache(compiler.loaded_kernel.__wrapped__)
    )
    monkeypatch.setattr(compiler, "_HAS_C_LAUNCHERS", False)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: 0, raising=False)
    x = torch.ones(8)
    launch = ActivationCall(x, None, "silu").plan([x]).launch
    seen.launch = lambda: compiler.bind(launch, torch.device("cuda", 0))([16, 32])
    return seen


def test_threads_share_one_kernel_that_is_wholly_loaded(driver):
    threads = [threading.Thread(target=driver.launch) for _ in range(4)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert len(driver.launches) == 4 and len(set(driver.launches)) == 1 and all(driver.launches)


def test_an_interrupted_load_is_not_kept(driver):
    driver.interruptions.append(KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        driver.launch()
    driver.launch()
    assert len(driver.launches) == 1 and all(driver.launches)


@pytest.mark.usefixtures("auto_has_kernels")
def test_a_kernel_that_cannot_be_built_means_pytorch_and_one_warning(driver, device, monkeypatch):
    import triton

    def refuse(*arguments):
        raise OSError("no assembler for this chip")

    monkeypatch.setattr(compiler, "build", refuse)
    monkeypatch.setattr(choice, "bind", compiler.bind)
    monkeypatch.setattr(errors, "_warned_of", set())
    x = torch.ones(2, 8, device=device)
    with warnings.catch_warnings(record=True) as caught, counting() as tally:
        warnings.simplefilter("always")
        assert modulate(x, x).eq(2).all() and modulate(x, x, x).eq(3).all()
    (message,) = [str(warning.message) for warning in caught]
    assert "OSError: no assembler" in message and triton.knobs.cache.dir in message
    assert tally.reasons == {"modulate: the kernel cannot be built or loaded (OSError)": 2}
    with backend("triton"), pytest.raises(RuntimeError, match="no assembler"):
        modulate(x, x)


@pytest.mark.gpu
@pytest.mark.usefixtures("auto_has_kernels")
def test_a_first_call_from_several_threads():
    x = torch.randn(7, 1160, device="cuda", dtype=torch.float16)

    def call(_):
        with counting() as tally:
            return torch.equal(
                modulate(x, x[0].float()), (x * (1 + x[0].float())).half()
            ), tally.fused

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(call, range(4))) == [(True, 1)] * 4


@pytest.mark.gpu
@pytest.mark.parametrize("suffix", ["cubin", "json"])
def test_a_truncated_file_in_the_cache(tmp_path, monkeypatch, suffix):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    code = "import torch, ditfuse\nx = torch.ones(8).cuda()\n"
    code += "print(ditfuse.modulate(x, x).sum().item())"

    def run():
        return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)

    assert "ditfuse" not in run().stderr
    (file,) = tmp_path.rglob(f"row_kernel.{suffix}")
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    result = run()
    assert result.stdout == "16.0\n", result.stderr
    assert result.stderr.count("cannot be built or loaded") == 1 and str(tmp_path) in result.stderr
