import os
import subprocess
import sys
import threading

import pytest
import torch

from ditfuse.ops.activation import gelu
from ditfuse.runtime import choice
from ditfuse.runtime.choice import backend
from ditfuse.runtime.step import counting, current_step


def python(code, **environment):
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"} | environment
    return subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True
    )


def test_import_and_cpu_ops_need_only_torch():
    result = python(
        "import sys, torch, ditfuse\n"
        "ditfuse.modulate(torch.ones(2, 4), 1.0, norm=ditfuse.Norm('rms'))\n"
        "print({'triton', 'diffusers'} & set(sys.modules), torch.cuda.is_initialized())\n"
        "print(ditfuse.runtime.step.current_step().backend)",
        DITFUSE_BACKEND="torch",
    )
    assert result.stdout.splitlines() == ["set() False", "torch"], result.stderr


def test_a_triton_that_cannot_start_means_the_reference_and_one_warning():
    result = python(
        "import sys, torch, ditfuse\n"
        "sys.modules['triton'] = None\n"
        "torch.cuda.get_device_capability = lambda device: (9, 0)\n"
        "from ditfuse.runtime.choice import obstacle\n"
        "for index in (0, 1): print(obstacle(torch.device('cuda', index), 'auto'))",
        PYTHONWARNINGS="always::RuntimeWarning",
    )
    assert result.stdout.count("Triton cannot start") == 2
    assert result.stderr.count("ditfuse runs its ops in PyTorch") == 1


@pytest.mark.parametrize("name", ["cpu", "mps", "privateuseone"])
def test_other_devices_take_the_reference(name):
    assert f"the tensors are on {name}" in choice.obstacle(torch.device(name), "auto")


def test_triton_raises_with_the_reason(device):
    with (
        backend("triton"),
        pytest.raises(RuntimeError, match=r"gelu cannot run its kernel: .*float64"),
    ):
        gelu(torch.ones(2, dtype=torch.float64, device=device))


def test_a_launch_error_is_not_swallowed(device, monkeypatch):
    def failing(addresses):
        raise OSError("launch failed")

    monkeypatch.setattr("ditfuse.ops.activation.GELU.routes", {})
    monkeypatch.setattr(choice, "obstacle", lambda device, mode: None)
    monkeypatch.setattr(choice, "bind", lambda launch, device: failing)
    with pytest.raises(OSError, match="launch failed"):
        gelu(torch.ones(2, 64, device=device))


def test_backends_nest_and_belong_to_their_thread(device):
    seen = []
    with backend("triton"), backend("torch"), counting() as tally:
        gelu(torch.ones(2, device=device))
        thread = threading.Thread(target=lambda: seen.append(current_step().backend))
        thread.start(), thread.join()
    assert (seen, current_step().backend, tally.fused) == (["auto"], "auto", 0)
    with pytest.raises(ValueError, match="backend is 'cuda'; expected one of"), backend("cuda"):
        pass
