import copy

import accelerate
import pytest
import torch
from torch._subclasses import FakeTensorMode

from ditfuse.patching import autocast
from ditfuse.patching.patcher import patch, unpatch
from ditfuse.patching.reporting import report
from ditfuse.runtime.choice import backend
from ditfuse.samples.denoisers import SAMPLES
from ditfuse.samples.linears import block_linears, with_loras
from tests.models.rig import Rig
from tests.support.bits import assert_same_bits
from tests.support.cuda_autocast import cudas_autocast, with_cudas_lists


@pytest.fixture
def rig(device):
    return Rig(SAMPLES["flux2"].small(), device)


@pytest.mark.cpu_only("a GPU needs no model")
def test_the_model_gives_the_dtypes_of_this_builds_autocast_on_fake_gpu_tensors():
    def dtypes(device):
        x = torch.empty(1, 2, 2, 2, dtype=torch.float16, device=device)
        steps = {**autocast._RESTATED, "product": lambda x: x.float() @ x}
        del steps["replicate"], steps["reflect"]  # Indexing a fake tensor asks for the device.
        return {name: step(x).dtype for name, step in steps.items()}

    with cudas_autocast("cpu", torch.float16):
        modelled = dtypes("cpu")
    torch.set_autocast_enabled("cuda", True)
    try:
        with FakeTensorMode():
            assert dtypes("cuda") == modelled
    finally:
        torch.set_autocast_enabled("cuda", False)
    assert {*modelled.values()} == {torch.float16, torch.float32}


@pytest.mark.gpu
def test_the_recipes_know_this_builds_autocast():
    with torch.autocast("cuda"):
        assert autocast.obstacle() is None


@pytest.mark.filterwarnings("ignore:ditfuse fused nothing")
def test_the_cpus_own_autocast_runs_as_stock():
    rig = Rig(SAMPLES["flux2"].small(), "cpu")
    with backend("torch"), torch.no_grad(), torch.autocast("cpu"):
        assert_same_bits(patch(rig.twin)(**rig.inputs), rig.stock(**rig.inputs))
    assert ["rounds in other places" in reason for reason in report(rig.twin).reasons] == [True]


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("is_on", [True, False], ids=["autocast", "plain"])
def test_fp32_adapters_on_a_16_bit_base(rig, count, is_on):
    with_loras(rig.stock, block_linears(rig.stock), count, rank=4)
    for name, parameter in rig.stock.named_parameters():
        parameter.data = parameter.float() if "lora" in name else parameter.data
    with with_cudas_lists(), torch.autocast(rig.device, torch.bfloat16, is_on):
        rig.assert_all_fused()


@pytest.mark.parametrize("order", ["before", "after"])
def test_a_model_that_accelerate_has_prepared(rig, order, monkeypatch):
    monkeypatch.setattr(accelerate.state.AcceleratorState, "_shared_state", {})
    accelerator = accelerate.Accelerator(mixed_precision="bf16")
    unprepared = patch(copy.deepcopy(rig.stock))
    with with_cudas_lists():
        with torch.autocast(rig.device, torch.bfloat16):
            rig.run(unprepared)
        counts = report(unprepared)
        unpatch(unprepared)
        rig.enable(accelerator.prepare, order)
        assert rig.assert_same().dtype == torch.float32
        assert (report(rig.twin).fused, report(rig.twin).reasons) == (counts.fused, {})
        assert_same_bits(rig.run(unpatch(rig.twin)), rig.run(rig.stock))
