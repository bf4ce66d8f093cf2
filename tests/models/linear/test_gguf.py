import itertools

import diffusers
import gguf
import pytest
import torch
from diffusers.quantizers.gguf.utils import GGUFLinear, GGUFParameter

from ditfuse.models.linear.gguf import FAMILY
from ditfuse.ops.block_formats import GGUF_FORMATS
from ditfuse.patching.patcher import patch
from ditfuse.patching.reporting import report
from ditfuse.samples.linears import as_gguf, block_linears
from tests.models.linear.contract import Contract
from tests.support.gguf_blocks import random_blocks


def write_file(path, model):
    """The block linears take each format in turn. The gguf package cannot quantise to K formats."""
    writer, formats = gguf.GGUFWriter(path, "flux"), itertools.cycle([*GGUF_FORMATS, "BF16"])
    quantised = {f"{name}.weight" for name in block_linears(model)}
    for key, weight in model.state_dict().items():
        name, data = next(formats) if key in quantised else "F32", weight.float().cpu().numpy()
        if name.endswith("_K"):
            scales = lambda count: torch.randn(count) * 3e-5  # noqa: E731
            data = random_blocks(name, len(data), data.shape[1] // 256, scales).numpy()
        else:
            data = gguf.quantize(data, gguf.GGMLQuantizationType[name])
        writer.add_tensor(key, data, raw_dtype=gguf.GGMLQuantizationType[name])
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()


class TestGGUF(Contract):
    recipes, op = FAMILY.parts, "dequantise"
    stock_cannot = ("sequential",)

    def convert(self, model, names):
        as_gguf(model, names, "Q4_K")

    @pytest.mark.parametrize("compute", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
    def test_a_file_with_every_format(self, rig, calls, tmp_path, compute):
        write_file(tmp_path / "model.gguf", rig.stock)
        rig.stock.save_config(tmp_path)
        rig.stock, rig.twin = (
            type(rig.stock)
            .from_single_file(
                str(tmp_path / "model.gguf"),
                config=str(tmp_path),
                quantization_config=diffusers.GGUFQuantizationConfig(compute_dtype=compute),
                torch_dtype=compute,
            )
            .to(rig.device)
            for _ in range(2)
        )
        rig.assert_all_fused(**rig.sample.inputs(rig.stock, compute, rig.device))
        assert {call[1] for call in calls} == set(GGUF_FORMATS)

    def test_a_format_without_a_kernel_is_reported(self, rig):
        def convert(model):
            self.convert_blocks(model)
            layer = next(m for m in model.modules() if isinstance(m, GGUFLinear))
            data = random_blocks(
                "Q4_0", layer.out_features, 8, lambda count: torch.randn(count) * 1e-3
            )
            layer.weight = GGUFParameter(
                data.to(rig.device), quant_type=gguf.GGMLQuantizationType.IQ4_NL
            )

        rig.enable(convert, "after")
        patch(rig.twin), rig.assert_same()
        assert report(rig.twin).reasons == {
            "GGUF: there is no kernel for IQ4_NL to torch.bfloat16": 1
        }
