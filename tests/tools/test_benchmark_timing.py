import os
from functools import partial
from types import SimpleNamespace

import torch

from benchmarks.support import crew, timing


def test_a_profile_has_the_calls_launches_and_not_the_wait_for_an_idle_gpu(monkeypatch, tmp_path):
    """The CPU's operators stand in for a GPU's kernels."""
    x, profile = torch.ones(4), torch.profiler.profile
    on_the_cpu = partial(profile, activities=[torch.profiler.ProfilerActivity.CPU])
    monkeypatch.setattr(torch.profiler, "profile", lambda activities: on_the_cpu())
    monkeypatch.setattr(
        torch.autograd, "DeviceType", SimpleNamespace(CUDA=torch.autograd.DeviceType.CPU)
    )
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    with_a_gpu = SimpleNamespace(cuda=SimpleNamespace(is_available=lambda: True))
    monkeypatch.setattr(crew, "torch", with_a_gpu)
    monkeypatch.setattr(crew, "_wait_for_an_idle_gpu", x.zero_)
    (lock := tmp_path / "lock").touch()
    monkeypatch.setenv("BENCHMARK_CREW", f"{os.getpid()} {lock}")

    launches = timing.launches(lambda: x.exp_().neg_())

    assert [name for name, _ in launches] == ["aten::exp_", "aten::neg_"]
    assert x.tolist() == [-1] * 4  # The wait did run.
