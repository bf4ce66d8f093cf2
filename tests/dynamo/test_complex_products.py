import pytest
import torch
import torch.nn.functional as F

from ditfuse.dynamo import complex_products
from tests.dynamo.rig import assert_compiled_alike, compiled, ours
from tests.support.tensors import maker

pytestmark = pytest.mark.usefixtures("inductor")


def rotated(x, table):
    numbers = torch.view_as_complex(F.rms_norm(x, [64]).float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(numbers * table[:, None]).flatten(-2)


def operands(device, tokens, dtype=torch.float32):
    angles = maker(device, dtype)(tokens, 32)
    return maker(device, torch.bfloat16)(2, tokens, 3, 64), torch.polar(angles * 0 + 1, angles)


@pytest.mark.parametrize("table", [torch.float32, torch.float64], ids=str)
def test_a_rotation_is_fused_in_real_numbers_with_eagers_bits(table, device, calls):
    run = compiled(rotated, dynamic=True)
    for tokens in (5, 9):
        assert_compiled_alike(run, rotated, *operands(device, tokens, table))
    assert "eager mul" not in calls and calls["aten stack"] == 1 and ours(calls) == {"modulate": 1}


def test_transposed_heads_are_fused_too(device, calls):
    def transposed(x, table):
        numbers = torch.view_as_complex(x.transpose(1, 2).float().unflatten(-1, (-1, 2)))
        return torch.view_as_real(numbers * table).flatten(-2)

    assert_compiled_alike(compiled(transposed), transposed, *operands(device, 5))
    assert "eager mul" not in calls and calls["aten stack"] == 1


def test_it_stays_pytorchs_if_no_form_has_its_bits(device, calls, monkeypatch):
    def wrong(call, p, q, r, s):
        return call(complex_products.MUL, p, q)

    monkeypatch.setattr(complex_products, "_SUMS", (wrong,))
    monkeypatch.setattr(complex_products.eagers_sums, "verdicts", {})
    assert_compiled_alike(compiled(rotated), rotated, *operands(device, 5))
    assert calls["eager mul"] == 1 and "aten stack" not in calls


@pytest.mark.parametrize(
    "combine",
    [lambda z, table: table * z, lambda z, table: z + table, lambda z, table: z.exp()],
    ids=["table first", "sum", "one operand"],
)
def test_other_complex_arithmetic_on_transposed_heads_is_pytorchs_own(combine, device, calls):
    def function(x, table):
        numbers = torch.view_as_complex(x.transpose(1, 2).float().unflatten(-1, (-1, 2)))
        return torch.view_as_real(combine(numbers, table)) * 2

    assert_compiled_alike(compiled(function), function, *operands(device, 5))
    assert calls["eager mul"] + calls["eager add"] + calls["eager exp"] == 1
