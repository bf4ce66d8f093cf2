import copy
import random

import numpy as np
import pytest
import torch

from ditfuse.models.denoisers import flux2
from ditfuse.patching.patcher import patch
from ditfuse.patching.reporting import report
from ditfuse.patching.verification import verify
from ditfuse.runtime.choice import backend
from ditfuse.samples.denoisers import SAMPLES
from ditfuse.samples.pipeline import klein
from tests.models.rig import Rig, on_kernels

DRAW = {"prompt": "a fox", "num_inference_steps": 1, "max_sequence_length": 8}


@pytest.fixture
def rig(device):
    return Rig(SAMPLES["flux2"].small(), device)


@pytest.fixture
def references():
    with backend("torch"):
        yield


def test_a_model_on_the_kernels(rig):
    with on_kernels():
        found = verify(rig.twin, **rig.inputs)
    assert found.identical and found.stock_repeats and found.report.fused == 2 * 14
    assert min(found.stock_seconds, found.patched_seconds) > 0
    assert "Identical: yes" in str(found) and "No kernel ran" not in str(found)


@pytest.mark.usefixtures("references")
@pytest.mark.parametrize(
    "options",
    [{}, {"output_type": "np", "generator": torch.Generator().manual_seed(3)}],
    ids=["PIL", "a generator"],
)
def test_a_pipeline_is_left_as_it_was_found(device, options):
    pipeline = klein(torch.bfloat16, device, small=True)

    def state():
        generators = (torch.default_generator, options.get("generator", torch.default_generator))
        owners = (pipeline, pipeline.image_processor, *pipeline.transformer.modules())
        return (
            [g.get_state().tolist() for g in generators],
            [sorted(vars(owner).keys() - {"_diffusers_hook"}) for owner in owners],
            pipeline.scheduler.timesteps.tolist(),
        )

    before, found = state(), verify(pipeline, **DRAW, **options)
    assert found.identical and found.report.fallback > 0 and "No kernel ran" in str(found)
    assert state() == before and "not patched" in report(pipeline).parts["transformer"]


@pytest.mark.usefixtures("references")
def test_a_patched_model_keeps_its_patch_and_counts_and_is_compared_with_stock(rig, monkeypatch):
    with torch.no_grad():
        patch(rig.twin, graphs=True)(**rig.inputs)
    attributes, counts = dict(vars(rig.twin)), report(rig.twin)
    monkeypatch.setattr(flux2, "gated", lambda x, *others, **options: x)
    found = verify(rig.twin, **rig.inputs)
    assert not found.identical and "the difference is ditfuse's" in str(found)
    assert vars(rig.twin) == attributes and report(rig.twin) == counts


@pytest.mark.usefixtures("references")
def test_all_global_generators_start_alike_and_arguments_are_not_written(rig):
    def noisy(module, arguments, keywords):
        keywords["hidden_states"].add_(random.random() + np.random.rand() + torch.rand(()).item())

    rig.twin.register_forward_pre_hook(noisy, with_kwargs=True)
    before = copy.deepcopy(rig.inputs["hidden_states"])
    assert verify(rig.twin, **rig.inputs).identical
    assert torch.equal(rig.inputs["hidden_states"], before)


@pytest.mark.usefixtures("references")
def test_it_says_when_stock_differs_from_itself(rig):
    calls = iter(range(9))
    rig.twin.proj_out.register_forward_hook(lambda module, x, y: y + next(calls))
    found = verify(rig.twin, **rig.inputs)
    assert not (found.identical or found.stock_repeats)
    assert "Stock differs from itself" in str(found)


@pytest.mark.usefixtures("references")
def test_errors_leave_the_target_as_it_was(rig):
    with pytest.raises(TypeError, match="holds no model"):
        verify(torch.nn.Linear(2, 2), torch.ones(2))
    with pytest.raises(TypeError, match="unexpected keyword"):
        verify(patch(rig.twin), prompt="a fox")
    assert report(rig.twin).unpatched == {}
    rig.twin.register_forward_hook(lambda *call: "done")
    with pytest.raises(TypeError, match="no tensor, array or picture"):
        verify(rig.twin, **rig.inputs)


@pytest.mark.cpu_only("it is about the interpreter")
def test_a_cpus_own_arithmetic_is_not_blamed_on_ditfuse(device):
    rig = Rig(SAMPLES["flux2"].small(), device, torch.float32)
    with backend("triton"):
        found = verify(rig.twin, **rig.inputs)
    assert not found.identical and "this CPU's own" in str(found) and "ditfuse's" not in str(found)
