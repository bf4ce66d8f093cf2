import gguf
import pytest
import torch
from diffusers.quantizers.gguf.utils import GGUFParameter, dequantize_gguf_tensor

from ditfuse.ops.block_formats import GGUF_FORMATS
from ditfuse.ops.dequantise import DEQUANTISE
from ditfuse.runtime.step import counting
from tests.support.bits import assert_agree, assert_same_bits
from tests.support.gguf_blocks import random_blocks

SCALES = {
    "any bits": None,
    "usual": lambda count: torch.randn(count) * 1e-3,
    "subnormal": lambda count: torch.randn(count) * 1e-6,
}


@pytest.mark.parametrize("name", GGUF_FORMATS)
@pytest.mark.each_triton
def test_matches_torch_as_diffusers_runs_it(device, dtype, name):
    data = torch.cat([random_blocks(name, 3, 3, scales) for scales in SCALES.values()]).to(device)
    weight = GGUFParameter(data, quant_type=gguf.GGMLQuantizationType[name])
    assert_agree(
        lambda: DEQUANTISE((data, name, dtype), (None,)),
        lambda: dequantize_gguf_tensor(weight).to(dtype),
    )


@pytest.mark.parametrize("name", GGUF_FORMATS)
def test_the_table_has_ggufs_sizes(name):
    form = GGUF_FORMATS[name]
    assert (form.values, form.size) == gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]


@pytest.mark.parametrize("name", ["e4m3fn", "e5m2"])
def test_every_fp8_value(device, dtype, name):
    data = torch.arange(256, device=device).to(torch.uint8)
    assert_agree(lambda: DEQUANTISE((data, name, dtype), (None,)))


def test_nothing_is_written_past_the_end(device):
    data, memory = random_blocks("Q4_0", 3, 1).to(device), torch.ones(200, device=device)
    assert_agree(lambda: DEQUANTISE((data, "Q4_0", torch.float32), (memory[:96].view(3, 32),)))
    assert memory[96:].eq(1).all()


def test_a_strided_weight_takes_the_reference(device, auto_has_kernels):
    data = random_blocks("Q8_0", 4, 2).to(device)
    with counting() as tally:
        (whole,), (part,) = (DEQUANTISE((x, "Q8_0", None), (None,)) for x in (data, data[:, :34]))
    assert_same_bits(part, whole[:, :32])
    assert (tally.fused, list(tally.reasons)) == (
        1,
        ["dequantise: the weight is strided or misaligned"],
    )


def test_half_a_block_raises():
    with pytest.raises(ValueError, match="data has 17 bytes a row; expected blocks of 34"):
        DEQUANTISE((torch.zeros(2, 17, dtype=torch.uint8), "Q8_0", None), (None,))
