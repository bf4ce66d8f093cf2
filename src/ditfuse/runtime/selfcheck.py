"""Compares each compiled kernel with this build of PyTorch, before its first use on a device."""

from collections.abc import Hashable, Iterable, Sequence

import torch
from torch import Tensor

from ditfuse.runtime import choice, evidence, settings, trial
from ditfuse.runtime.call import Call, Plan, Probe, settings_of, tensors_of
from ditfuse.runtime.evidence import same_bits
from ditfuse.runtime.experiment import experiment
from ditfuse.runtime.launch import variant

_DIFFERS = -1


def unsettled(doubts: Iterable[Probe | str], device: torch.device) -> list[Probe]:
    probes = (doubt for doubt in doubts if isinstance(doubt, Probe))
    return [probe for probe in probes if probe.matches.known(device, *probe.question) is None]


def first_doubt(doubts: Iterable[Probe | str], device: torch.device) -> str | None:
    """Why a stage may not have PyTorch's bits, if one may not."""
    for doubt in doubts:
        if isinstance(doubt, str):
            return doubt
        if not doubt.matches(device, *doubt.question):
            return f"the kernel's {doubt.stage} differs from this PyTorch's, so PyTorch computes it"
    return None


@experiment(settings.operators)
def tried(
    device: torch.device, kernel: Hashable, *, call: Call, outs: Sequence[Tensor], plan: Plan
) -> int:
    """The size of a stand-in on which the kernel has the reference's bits. 0 if it is too small."""
    twin = trial.stand_in(call, outs, plan)
    run, elements = choice.bind(twin.launch, device), trial.elements(twin.outs)
    addresses = [t.data_ptr() for t in (*tensors_of(twin.call), *twin.outs) if t is not None]
    rounds = evidence.rounds(elements)
    for _ in trial.fillings(twin, plan.elementwise, rounds):
        run(addresses)
        if not all(map(same_bits, twin.outs, twin.call.reference())):
            return _DIFFERS
    return elements if rounds else 0


def failure(call: Call, outs: Sequence[Tensor], plan: Plan) -> str | None:
    """Why the plan's launch may not have PyTorch's bits, if it may not. Or `Postponed`."""
    assert plan.launch is not None
    device = call[0].device
    if doubt := first_doubt(plan.doubts, device):
        return doubt
    kernel = variant(plan.launch), settings_of(type(call))()
    size = tried(device, kernel, call=call, outs=outs, plan=plan)
    # A kernel that could only be tried on a small call is tried again when a large one comes.
    if 0 <= 4 * size < min(trial.ELEMENTS, trial.elements(outs)):
        size = tried.anew(device, kernel, call=call, outs=outs, plan=plan)
    if size == _DIFFERS:
        return "the compiled kernel differs from this PyTorch's result, so it is not used"
    return None if size else evidence.TOO_SMALL
