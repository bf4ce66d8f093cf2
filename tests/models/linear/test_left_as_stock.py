"""Quantised linears that have no recipe. The glue around them is still fused."""

import pytest
import torch

from ditfuse.patching.reporting import report
from ditfuse.samples.denoisers import SAMPLES
from ditfuse.samples.linears import block_linears
from tests.models.denoisers.contract import either_order
from tests.models.rig import Rig


@either_order
@pytest.mark.parametrize("config", ["Int8WeightOnlyConfig", "Float8WeightOnlyConfig"])
def test_torchaos_weight_only_forms(device, config, order):
    from torchao import quantization

    rig = Rig(SAMPLES["flux2"].small(), device)
    names, config = (
        block_linears(rig.stock),
        getattr(quantization, config)(set_inductor_config=False),
    )
    rig.enable(lambda m: quantization.quantize_(m, config, lambda _, name: name in names), order)
    assert type(rig.twin.get_submodule(names[0]).weight) is not torch.nn.Parameter
    rig.assert_same()
    assert report(rig.twin).reasons == {}


@either_order
def test_bitsandbytes_nf4(device, order):
    layers = pytest.importorskip("bitsandbytes.nn")

    def quantise(model):
        for name in block_linears(model):
            old = model.get_submodule(name).cpu()
            new = layers.LinearNF4(*old.weight.mT.shape, bias=False, compute_dtype=torch.bfloat16)
            new.load_state_dict(old.state_dict())
            model.set_submodule(name, new.to(device))

    rig = Rig(SAMPLES["flux2"].small(), device)
    rig.enable(quantise, order)
    assert rig.twin.transformer_blocks[0].attn.to_q.weight.dtype == torch.uint8
    rig.assert_same()
    assert report(rig.twin).reasons == {}
