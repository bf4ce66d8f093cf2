"""The row template with the quantiser as its last stage, for a norm before FP8 linears."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ditfuse.ops.quantise import FP8, QUANTISE, QuantiseCall
from ditfuse.ops.row.call import MODULATE, RESIDUAL_MODULATE
from ditfuse.ops.row.fields import RowFields
from ditfuse.ops.row.plan import plan_rows
from ditfuse.runtime.call import Outs, Plan, Result
from ditfuse.runtime.operator import Operator

BY_ROW = (True, 0.0, math.inf)
"""The quantiser's options: a scale for each row, from a peak without bounds."""


class QuantisingCall(RowFields):
    """Its results go on with the modulated one in fp8, and with that one's scales."""

    __slots__ = ()

    def check(self) -> list[Result]:
        results = RowFields(*self).check()  # That asks its own reference.
        *rows, width = results[-1].shape
        count = math.prod(rows)
        return [*results, Result((count, width), FP8), Result((count, 1), torch.float32)]

    def reference(self) -> list[Tensor]:
        results = super().reference()
        return results + QuantiseCall(results[-1], *BY_ROW).reference()

    def plan(self, outs: Sequence[Tensor]) -> Plan | str:
        *own, rows, scales = outs
        is_usual = self.kind and rows.is_contiguous() and scales.is_contiguous()
        plan = plan_rows(self, own, (rows, scales)) if is_usual else ""
        return (Plan(None) if isinstance(plan, str) else plan)._replace(in_parts=_apart)


def _apart(call: QuantisingCall, outs: Outs) -> list[Tensor]:
    results = (MODULATE if call.update is None else RESIDUAL_MODULATE)(tuple(call), outs[:-2])
    return results + QUANTISE((results[-1].contiguous(), *BY_ROW, None, None), outs[-2:])


MODULATE_QUANTISE = Operator("modulate_quantise", QuantisingCall, results=3)
RESIDUAL_QUANTISE = Operator("residual_modulate_quantise", QuantisingCall, results=4)
