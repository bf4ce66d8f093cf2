import os
import sys

import pytest
import torch
from hypothesis import HealthCheck, settings

HAS_GPU = torch.cuda.is_available()
if os.environ.get("REQUIRE_GPU") and not HAS_GPU:  # Otherwise the interpreter would pass for one.
    pytest.exit("REQUIRE_GPU is set, but PyTorch cannot use a GPU", returncode=2)
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import.
torch.set_num_threads(1)
pytest.register_assert_rewrite(
    "tests.models.vae.contract", "tests.models.text.contract", "tests.models.linear.contract"
)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("EXAMPLES", "40")),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def _is_left_to_a_gpu(item):
    """The interpreter is too slow for every contract on every model, unless THOROUGH is set."""
    if HAS_GPU or os.environ.get("THOROUGH"):
        return False
    wanted = getattr(item.cls or item.module, "without_a_gpu", None)
    if wanted is not None and not any(words in item.name for words in wanted):
        return True
    order = getattr(item, "callspec", None) and item.callspec.params.get("order")
    return order == "before" and item.path.stem not in ("test_flux2", "test_lora", "test_casting")


def pytest_collection_modifyitems(items):
    for item in items:
        if _is_left_to_a_gpu(item):
            item.add_marker(pytest.mark.skip(reason="runs on a GPU, or with THOROUGH=1"))
        elif item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(params=[pytest.param("cuda", marks=pytest.mark.gpu) if HAS_GPU else "cpu"])
def device(request):
    """Where kernels run: on the GPU if there is one, and otherwise in Triton's interpreter."""
    return request.param


@pytest.fixture(params=[torch.bfloat16, torch.float16, torch.float32], ids=["bf16", "fp16", "fp32"])
def dtype(request):
    return request.param


@pytest.fixture(params=["installed"] if HAS_GPU else ["older", "newer"])
def release(request, monkeypatch):
    """The PyTorch to match. Without a GPU, the kernels and the model take each known order."""
    from ditfuse.models.vae import layouts

    layouts.after.cache_clear()
    if not HAS_GPU:
        from ditfuse.ops import orders
        from tests.support import cuda_order

        place = {"older": 0, "between": 1, "newer": -1}[request.param]
        tables = {"merge": orders.MERGES, "erf": orders.ERFS, "group": orders.GROUP_ORDERS}
        for name, table in tables.items():
            monkeypatch.setitem(cuda_order.MODELLED, name, list(table)[place])
            monkeypatch.setitem(orders._chosen, (torch.device("cpu"), name), list(table)[place])
        _forget_routes(monkeypatch)
    yield
    layouts.after.cache_clear()


@pytest.fixture
def auto_has_kernels(monkeypatch):
    """Nothing is checked yet, and "auto" takes the interpreter as it would a GPU."""
    from ditfuse.runtime import choice, selfcheck

    obstacle = choice.obstacle
    monkeypatch.setattr(
        choice, "obstacle", lambda device, mode: obstacle(device, mode.replace("auto", "triton"))
    )
    monkeypatch.setattr(selfcheck, "_verdicts", {})
    monkeypatch.setattr(selfcheck, "_tried", {})
    if not HAS_GPU:
        monkeypatch.setattr("ditfuse.ops.reduction._PROBE_ROWS", 32)
        monkeypatch.setattr("ditfuse.runtime.trial.ELEMENTS", 2**13)
        monkeypatch.setattr("ditfuse.runtime.trial.ROUNDS", 1)
    _forget_routes(monkeypatch)


def _forget_routes(monkeypatch):
    from ditfuse.runtime.operator import Operator

    for name, module in list(sys.modules.items()):
        for value in vars(module).values() if name.startswith("ditfuse.ops.") else ():
            if isinstance(value, Operator):
                monkeypatch.setattr(value, "routes", {})


@pytest.fixture(autouse=True)
def _clean_slate():
    torch.manual_seed(0)
    torch.cuda.empty_cache()  # Parallel workers share the GPU.


@pytest.fixture(autouse=True)
def _every_call_waits_for_its_kernel(monkeypatch):
    """Otherwise PyTorch would compute most of a small model's first step."""
    monkeypatch.setattr("ditfuse.runtime.backlog.PATIENCE", 0)


@pytest.fixture(autouse=True)
def _large_tiles(request, monkeypatch):
    """The interpreter's time goes by programs. The ops' own tests use the real tiles."""
    folder = request.path.relative_to(request.config.rootpath).parts[1]
    of_models = folder in ("models", "patching", "released") or request.path.stem == "test_backlog"
    if of_models and not HAS_GPU:
        channel = ("ops.channel.geometry", "ops.channel.groups")
        for module in (
            "runtime.launch",
            "ops.reduction",
            "ops.head.plan",
            "ops.quantise",
            *channel,
        ):
            monkeypatch.setattr(f"ditfuse.{module}.TILE_ELEMENTS", 2**14)
        monkeypatch.setattr("ditfuse.ops.dequantise.UNITS", 2**16)
        monkeypatch.setattr("ditfuse.ops.low_rank.TILE", (64, 2048))
