"""Makes the interpreter fail where a GPU would: outside an operand's memory, or misaligned.

Launches get bare addresses, so this notes the storage behind each. Load it before ditfuse, with
`pytest -p tests.support.bounds`.
"""

import bisect

import numpy as np
import pytest
import torch

storages, allowed = {}, []
data_ptr = torch.Tensor.data_ptr


def _noting(tensor):
    if (address := data_ptr(tensor)) and type(tensor) in (torch.Tensor, torch.nn.Parameter):
        storage = tensor.untyped_storage()
        storages.pop(address, None)
        storages[address] = storage.data_ptr(), storage.data_ptr() + storage.nbytes()
    return address


def _extent(address):
    """An address may lie inside an allocation, and where a freed one lay. So the latest counts."""
    return next(own for own in reversed(storages.values()) if own[0] <= address < own[1])


def _check(pointers, mask):
    addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
    if addresses.size and allowed:
        size = max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
        start, end = allowed[bisect.bisect(allowed, (int(addresses.min()), 2**64)) - 1]
        assert start <= int(addresses.min()) and int(addresses.max()) + size <= end, "out of bounds"


@pytest.fixture(autouse=True)
def _bounds(monkeypatch):
    from triton.runtime.interpreter import InterpreterBuilder as Builder

    from ditfuse.runtime import interpreter

    bind, load, store = interpreter.bind, Builder.create_masked_load, Builder.create_masked_store

    def checking(launch, device):
        def launcher(addresses):
            for (pointer, _), address in zip(filter(None, launch.operands), addresses):
                assert not (pointer.aligned and address % 16), "misaligned"
            allowed[:] = sorted(map(_extent, filter(None, addresses)))
            bind(launch, device)(addresses)

        return launcher

    monkeypatch.setattr(interpreter, "bind", checking)
    monkeypatch.setattr(
        Builder,
        "create_masked_load",
        lambda b, p, mask, *r: _check(p, mask) or load(b, p, mask, *r),
    )
    monkeypatch.setattr(
        Builder,
        "create_masked_store",
        lambda b, p, y, mask, *r: _check(p, mask) or store(b, p, y, mask, *r),
    )


torch.Tensor.data_ptr = _noting
