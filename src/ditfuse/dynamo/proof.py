"""Whether a compiled graph has eager's bits, under the present settings."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ditfuse.dynamo import check, diagnosis, stirring
from ditfuse.dynamo.draws import Uncheckable
from ditfuse.dynamo.lowering import Lowered
from ditfuse.dynamo.nodes import main_device
from ditfuse.runtime import evidence, settings
from ditfuse.runtime.call import KERNEL_DTYPES
from ditfuse.runtime.experiment import NO_MEMORY, Experiment, Postponed
from ditfuse.runtime.step import counting_apart
from ditfuse.runtime.tally import Tally, summary

ELSEWHERE = "it differs from eager PyTorch at other settings or sizes than it was compiled for"
_CHEAP = 2**22  # A graph with few results gets as many rounds as it takes to read so many elements.


def _elements(items: Sequence[Any]) -> int:
    return sum(x.numel() for x in items if isinstance(x, Tensor))


class Proof:
    """A verdict is what is wrong with the compiled graph, which is empty if nothing is."""

    def __init__(self, eager: fx.GraphModule, compiled: Lowered) -> None:
        self.eager, self.compiled, self.device = eager, compiled, main_device(eager.graph)
        self.counts = Tally()
        """Those of the last compiled run on the side."""
        self._fault = Experiment(self._compare, settings.everything)
        self._has_passed = False
        self._draws: bool | None = None

    def _question(self, inputs: Sequence[Any]) -> Hashable:
        """A graph that has drawn cannot start over if it fails, so it is checked at each size."""
        if not self._draws:
            return None
        return tuple((x.shape, x.stride()) if isinstance(x, Tensor) else repr(x) for x in inputs)

    def known(self, inputs: Sequence[Any]) -> str | None:
        return self._fault.known(self.device, self._question(inputs))

    def verdict(self, inputs: list[Any], outcome: list[Any]) -> str:
        """For a call that has run eagerly, with its inputs as they were before."""
        most = max(evidence.MOST_ROUNDS, _CHEAP // max(_elements(inputs), 1))
        if not (rounds := evidence.rounds(_elements(outcome), most)):
            raise Postponed(evidence.TOO_SMALL)
        call = {"inputs": inputs, "outcome": outcome, "rounds": rounds}
        autocast = torch.is_autocast_enabled(self.device.type)
        try:
            stirred = stirring.places_to_stir(self.eager.graph, inputs)
            if self._draws is None:
                self._draws = check.draws(self.eager.forward, inputs, self.compiled.written)
            question = self._question(inputs)
            fault = self._fault(self.device, question, **call, stirred=stirred, autocast=autocast)
        except torch.OutOfMemoryError:
            raise Postponed(NO_MEMORY) from None
        except Postponed:
            raise
        except Exception as error:  # The call itself has succeeded, so no error is the caller's.
            return (
                f"it cannot be checked ({error if type(error) is Uncheckable else summary(error)})"
            )
        self._has_passed |= not fault
        return fault

    def _compare(
        self,
        device: torch.device,
        question: Hashable,
        *,
        inputs: list[Any],
        outcome: list[Any],
        rounds: int,
        stirred: list[int],
        autocast: bool,
    ) -> str:
        """On the call's own inputs, and then on stirred ones."""
        with torch.autocast(device.type, enabled=autocast):
            fault = self._fault_on(inputs, self._expected(inputs) if self._draws else outcome)
            for turn in range(rounds):
                if fault:
                    break
                other = check.copies(inputs, stirred)
                for place in stirred:
                    stirring.stir(other[place], seed=turn * len(other) + place)
                due = self._expected(other)
                floats = [x for x in due if isinstance(x, Tensor) and x.dtype in KERNEL_DTYPES]
                if floats and all(x.isnan().all() for x in floats):
                    raise Postponed(stirring.DULL)
                fault = self._fault_on(other, due)
        return fault

    def _expected(self, inputs: list[Any]) -> list[Any]:
        return check.on_the_side(self.eager.forward, inputs, self.compiled.written, self._draws)

    def _fault_on(self, inputs: list[Any], expected: list[Any]) -> str:
        run, written = self.compiled
        try:
            with counting_apart() as self.counts:
                if evidence.agree(check.on_the_side(run, inputs, written, self._draws), expected):
                    return ""
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            return ELSEWHERE if self._has_passed else f"its compiled form fails ({summary(error)})"
        if self._has_passed:
            return ELSEWHERE
        place = diagnosis.first_difference(self.eager, inputs, self._draws)
        return f"its compiled form differs from eager PyTorch, {place}"
