import os
import sys
from collections import Counter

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
    "tests.models.denoisers.contract",
    "tests.models.denoisers.never_worse",
    "tests.models.denoisers.training",
    "tests.models.training",
    "tests.models.vae.contract",
    "tests.models.text.contract",
    "tests.models.linear.contract",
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


def _is_too_slow_without_a_gpu(item):
    """The interpreter is too slow for every contract on every model."""
    marks = {mark.name for mark in item.iter_markers()}
    if "cpu_only" in marks:
        return False
    wanted = item.get_closest_marker("without_a_gpu")
    if wanted and not wanted.args:
        return False
    return "slow" in marks or bool(wanted and marks.isdisjoint(wanted.args))


@pytest.hookimpl(tryfirst=True)  # `-m gpu` must see the marks that this adds.
def pytest_collection_modifyitems(items):
    """Each test that is skipped here gets the mark by which the GPU's machine runs it."""
    for item in items:
        if item.get_closest_marker("cpu_only") and HAS_GPU:
            item.add_marker(pytest.mark.skip(reason=item.get_closest_marker("cpu_only").args[0]))
        elif item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        elif _is_too_slow_without_a_gpu(item):
            item.add_marker(pytest.mark.gpu)
            if not (HAS_GPU or os.environ.get("THOROUGH")):
                item.add_marker(pytest.mark.skip(reason="runs beside a GPU, or with THOROUGH=1"))


@pytest.fixture(params=[pytest.param("cuda", marks=pytest.mark.gpu) if HAS_GPU else "cpu"])
def device(request):
    """Where kernels run: on the GPU if there is one, and otherwise in Triton's interpreter."""
    return request.param


@pytest.fixture(
    params=[pytest.param(torch.bfloat16, marks=pytest.mark.smoke), torch.float16, torch.float32],
    ids=["bf16", "fp16", "fp32"],
)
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
        asks = orders.ask_merge, orders.ask_erf, orders.ask_group_order
        for (name, table), ask in zip(tables.items(), asks):
            monkeypatch.setitem(cuda_order.MODELLED, name, list(table)[place])
            monkeypatch.setitem(orders.ASSUMED, ask, list(table)[place])
        _forget_routes(monkeypatch)
    yield
    layouts.after.cache_clear()


@pytest.fixture
def auto_has_kernels(monkeypatch):
    """Nothing is checked yet, and "auto" takes the interpreter as it would a GPU."""
    from ditfuse.runtime import backlog, choice

    obstacle = choice.obstacle
    monkeypatch.setattr(
        choice, "obstacle", lambda device, mode: obstacle(device, mode.replace("auto", "triton"))
    )
    monkeypatch.setattr(backlog, "_met", set())
    monkeypatch.setattr("ditfuse.models.parts.norms.SMALL", 0)
    _forget_verdicts(monkeypatch)
    if not HAS_GPU:
        monkeypatch.setattr("ditfuse.ops.reduction._PROBE_ROWS", 32)
        monkeypatch.setattr("ditfuse.runtime.trial.ELEMENTS", 2**13)
        monkeypatch.setattr("ditfuse.runtime.trial.ROUNDS", 1)
    _forget_routes(monkeypatch)


def _all_of(kind):
    ours = [module for name, module in [*sys.modules.items()] if name.startswith("ditfuse.")]
    return {value for module in ours for value in vars(module).values() if type(value) is kind}


def _forget_routes(monkeypatch):
    from ditfuse.runtime.operator import OPERATORS

    for operator in OPERATORS:
        monkeypatch.setattr(operator, "routes", {})


def _forget_verdicts(monkeypatch):
    from ditfuse.runtime.experiment import Experiment

    for experiment in _all_of(Experiment):
        monkeypatch.setattr(experiment, "verdicts", {})


@pytest.fixture
def no_verdicts(monkeypatch):
    """For a test that puts a stand-in in a library's place."""
    _forget_verdicts(monkeypatch)
    _forget_routes(monkeypatch)


@pytest.fixture
def backward_launches(monkeypatch):
    """How often each backward op has run as a kernel."""
    from ditfuse.runtime.operator import Operator
    from ditfuse.runtime.step import counting

    launches, in_backward = Counter(), Operator.in_backward

    def counted(operator, *arguments):
        with counting() as tally:
            results = in_backward(operator, *arguments)
        launches.update([operator.name] * tally.fused)
        return results

    monkeypatch.setattr(Operator, "in_backward", counted)
    return launches


@pytest.fixture(autouse=True)
def _clean_slate():
    torch.manual_seed(0)
    torch.cuda.empty_cache()  # Parallel workers share the GPU.


@pytest.fixture(autouse=True)
def _convolutions_of_this_test():
    """Without a GPU, some tests run on the CPU's own, and others on the model of CUDA's."""
    if not HAS_GPU and (module := sys.modules.get("ditfuse.models.vae.convolution")):
        module.keeps_its_bits.verdicts.clear()


@pytest.fixture(autouse=True)
def _large_tiles(request, monkeypatch):
    """The interpreter's time goes by programs. The ops' own tests use most real tiles."""
    folder = request.path.relative_to(request.config.rootpath).parts[1]
    of_models = folder in ("models", "patching", "stored") or request.path.stem == "test_backlog"
    if not HAS_GPU:  # A group's statistics take 16 programs of 64 steps, however small it is.
        monkeypatch.setattr("ditfuse.ops.channel.groups.TILE_ELEMENTS", 2**15)
        monkeypatch.setattr("ditfuse.ops.channel.groups.ROUND_ELEMENTS", 16)
    if of_models and not HAS_GPU:
        from ditfuse.ops.low_rank import call as low_rank

        for module in (
            "runtime.launch",
            "ops.reduction",
            "ops.head.plan",
            "ops.quantise",
            "ops.channel.geometry",
        ):
            monkeypatch.setattr(f"ditfuse.{module}.TILE_ELEMENTS", 2**14)
        monkeypatch.setattr("ditfuse.ops.dequantise.UNITS", 2**16)
        monkeypatch.setattr("ditfuse.ops.low_rank.backward.TILE_COLUMNS", 2048)
        for name in ("SINGLE_TILES", "STRIPS"):
            monkeypatch.setattr(low_rank, name, getattr(low_rank, name)._replace(columns=2048))


@pytest.fixture
def no_downloads(monkeypatch, tmp_path):
    """A tiny pipeline stands in for any that a manual's example would download."""
    import diffusers

    from tests.support.pipeline import tiny_pipeline

    def from_pretrained(*arguments, **options):
        pipeline = tiny_pipeline().to("cuda" if torch.cuda.is_available() else "cpu")
        pipeline.to = lambda device: pipeline
        return pipeline

    monkeypatch.setattr(diffusers.DiffusionPipeline, "from_pretrained", from_pretrained)
    monkeypatch.chdir(tmp_path)
