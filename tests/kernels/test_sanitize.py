import pytest

from ditfuse.runtime.step import counting
from tests.kernels.sanitize import run_every_kernel


@pytest.mark.long
def test_the_sanitizers_program_runs_on_kernels_alone(device, backward_launches):
    with counting() as tally:
        run_every_kernel(device)
    assert tally.fused > 50 and not tally.reasons
    assert {"row_backward", "head_backward", "activation_backward"} <= backward_launches.keys()
