"""Turns quantised weights into floats, with the roundings of diffusers' GGUF code."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ditfuse.ops import checks
from ditfuse.ops.block_formats import FORMATS, BlockFormat, Field
from ditfuse.runtime.call import Plan, Result
from ditfuse.runtime.launch import VECTOR_BYTES, Integer, Launch, Pointer, ceil_div
from ditfuse.runtime.operator import Operator

UNITS = 256
"""A program's share, in units of 8 values."""


def _unpacked(blocks: Tensor, field: Field, count: int) -> Tensor:
    index, per_byte = torch.arange(count, device=blocks.device), 8 // field.bits
    byte = field.at + index // (field.run * per_byte) * field.run + index % field.run
    shift = (index // field.run % per_byte * field.bits).to(torch.uint8)
    return blocks[:, byte] >> shift & 2**field.bits - 1


def _half(blocks: Tensor, at: int) -> Tensor:
    return blocks[:, at : at + 2].flatten().clone().view(torch.float16)[:, None]


def _factors(blocks: Tensor, form: BlockFormat) -> tuple[Tensor, Tensor]:
    """For the scale and the minimum of each group."""
    table = blocks[:, form.scales_at :]
    if form.scales == "paired":
        scales, minima, rest = table[:, :12].split(4, 1)
        return (
            torch.cat([scales & 63, rest & 15 | scales >> 6 << 4], 1),
            torch.cat([minima & 63, rest >> 4 | minima >> 6 << 4], 1),
        )
    if form.scales == "nibbles":
        return table[:, :16] & 15, table[:, :16] >> 4
    if form.scales == "split":
        bits = _unpacked(table, form.scale_low, 16) | _unpacked(table, form.scale_high, 16) << 4
        return bits.short() - 32, bits
    return table[:, :16].view(torch.int8), table


def _values(blocks: Tensor, form: BlockFormat) -> Tensor:
    q = _unpacked(blocks, form.low, form.values)
    if form.high:
        q = q | _unpacked(blocks, form.high, form.values) << form.low.bits
    q = (q ^ 128 if form.low.bits == 8 else q).half() - form.zero
    scale = _half(blocks, form.scale_at)
    if not form.scales:
        return scale * q if form.minimum_at is None else scale * q + _half(blocks, form.minimum_at)
    scales, minima = _factors(blocks, form)
    y = (scale * scales)[..., None] * q.unflatten(1, (-1, form.group))
    return (
        y if form.minimum_at is None else y - (_half(blocks, form.minimum_at) * minima)[..., None]
    )


class DequantiseCall(NamedTuple):
    data: Tensor  # Bytes, with whole blocks in each row.
    format: str
    dtype: torch.dtype | None

    def labels(self) -> Sequence[str]:
        return ("data",)

    def check(self) -> list[Result]:
        data = self.data
        checks.check_choice("format", self.format, tuple(FORMATS))
        checks.check_axes("data", data, 1)
        form = FORMATS[self.format]
        if data.dtype != torch.uint8:
            raise TypeError(f"data has dtype {data.dtype}; expected torch.uint8")
        if data.shape[-1] % form.size:
            raise ValueError(
                f"data has {data.shape[-1]} bytes a row; expected blocks of {form.size}"
            )
        shape = (*data.shape[:-1], data.shape[-1] // form.size * form.values)
        return [Result(shape, self.dtype or torch.float16)]

    def reference(self) -> list[Tensor]:
        form, (result,) = FORMATS[self.format], self.check()
        if form.fp8:
            return [self.data.view(getattr(torch, f"float8_{form.fp8}")).to(result.dtype)]
        return [
            _values(self.data.reshape(-1, form.size), form).reshape(result.shape).to(result.dtype)
        ]

    def plan(self, outs: Sequence[Tensor]) -> Plan | str:
        from ditfuse.kernels.dequantise import dequantise_kernel

        (out,), data = outs, self.data
        if reason := checks.dtype_reason(outs):
            return reason
        if not (data.is_contiguous() and out.is_contiguous()) or data.data_ptr() % 4:
            return "the weight is strided or misaligned"
        aligned = out.data_ptr() % VECTOR_BYTES == 0
        operands = [(Pointer(torch.uint8, False), ()), (Pointer(out.dtype, aligned), ())]
        units = out.numel() // 8
        arguments = (Integer(units), FORMATS[self.format], UNITS)
        launch = Launch(dequantise_kernel, ceil_div(units, UNITS), 4, operands, arguments)
        return Plan(launch, elementwise=True)


DEQUANTISE = Operator("dequantise", DequantiseCall)
