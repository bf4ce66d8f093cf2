"""The reducers' fp32 statistics, where a different order shows in about every second row."""

import numpy as np
import pytest
import torch

from ditfuse.ops.norm import Norm
from ditfuse.ops.reduction import has_pytorch_statistics, kernel_statistics, plan_norm
from ditfuse.runtime.evidence import sample
from tests.support import cuda_order
from tests.support.bits import assert_same_bits

WIDTHS = [4, 64, 72, 128, 164, 256, 328, 1152, 1536, 2432, 3072, 3840, 4096, 5120, 6144, 8192]
NORMS = {"layer": Norm("layer"), "rms": Norm("rms"), "mean": Norm("rms", rounding="before_weight")}


def case(*values):
    return pytest.param(*values, marks=[pytest.mark.each_triton] * (values[-1] in (72, 2432, 3072)))


def modelled(name, x):
    if name == "layer":
        return np.hstack(cuda_order.layer_norm_statistics(x, 1e-6, cuda_order.MODELLED["merge"]))
    scale = (
        cuda_order.rms_norm_scale(x, 1e-6)
        if name == "rms"
        else 1 / np.sqrt(cuda_order.mean(x * x) + np.float32(1e-6))
    )
    return np.hstack([np.zeros_like(scale), scale])


@pytest.mark.cpu_only("the model has the CPU's rsqrt")
@pytest.mark.parametrize(
    ("name", "rows", "width"),
    [case(name, 16, width) for name in NORMS for width in [3, 130, *WIDTHS]]
    + [case("mean", rows, width) for rows in (1, 3, 9) for width in (72, 512, 8192)],
)
def test_order_is_the_numpy_models(name, rows, width):
    assert_has_the_models_order(name, rows, width)


@pytest.mark.cpu_only("the model has the CPU's rsqrt")
@pytest.mark.parametrize("release", ["newer"], indirect=True)
@pytest.mark.parametrize("width", [case(width) for width in (3, 130, 384, *WIDTHS)])
def test_the_newer_merge_is_the_numpy_models(release, width):
    assert_has_the_models_order("layer", 16, width)


def assert_has_the_models_order(name, rows, width):
    x = sample(rows, width, torch.float32, torch.device("cpu"))
    stage, numbers, _ = plan_norm(NORMS[name], x, width, x.device)
    with np.errstate(all="ignore"):
        expected = torch.from_numpy(modelled(name, x.numpy()))
    assert_same_bits(kernel_statistics(x, stage, numbers), expected)


def test_the_model_tells_orders_apart():
    x = sample(64, 3072, torch.float32, torch.device("cpu")).numpy()
    assert (modelled("rms", x) != modelled("mean", x)).any()
    assert (modelled("rms", x) != modelled("rms", x[:, ::-1])).any()


@pytest.mark.gpu
@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize(
    ("name", "rows"), [("layer", 256), ("rms", 256), ("mean", 256), ("mean", 3)]
)
def test_order_is_pytorchs(name, rows, width):
    for dtype in (
        (torch.float32,) if name == "mean" else (torch.bfloat16, torch.float16, torch.float32)
    ):
        x = torch.empty(rows, width, dtype=dtype, device="cuda")
        assert has_pytorch_statistics(
            x.device, plan_norm(NORMS[name], x, width, x.device).stage, dtype, rows
        )
