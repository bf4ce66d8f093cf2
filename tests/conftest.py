import os

import pytest
import torch
from hypothesis import HealthCheck, settings

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import.
torch.set_num_threads(1)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("EXAMPLES", "40")),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(params=[pytest.param("cuda", marks=pytest.mark.gpu) if HAS_GPU else "cpu"])
def device(request):
    """Where kernels run: on the GPU if there is one, and otherwise in Triton's interpreter."""
    return request.param


@pytest.fixture(params=[torch.bfloat16, torch.float16, torch.float32], ids=["bf16", "fp16", "fp32"])
def dtype(request):
    return request.param


@pytest.fixture(autouse=True)
def _clean_slate():
    torch.manual_seed(0)
    torch.cuda.empty_cache()  # Parallel workers share the GPU.


@pytest.fixture(autouse=True)
def _large_tiles(request, monkeypatch):
    """The interpreter's time goes by programs. The ops' own tests use the real tiles."""
    if not HAS_GPU and request.path.parent.name in ("models", "patching", "released"):
        for module in ("runtime.launch", "ops.reduction", "ops.head.call"):
            monkeypatch.setattr(f"ditfuse.{module}.TILE_ELEMENTS", 2**14)
