import torch

import ditfuse
from ditfuse.samples.denoisers import SAMPLES
from tests.models.rig import Rig, on_kernels
from tests.support.pipeline import tiny_pipeline


def test_it_names_every_part_and_keeps_calls_apart_from_modules():
    pipeline = tiny_pipeline()
    pipeline.text_encoder = torch.nn.Linear(2, 2)
    attention = ditfuse.patch(pipeline.transformer).transformer_blocks[0].attn
    attention.forward = lambda *arguments: None
    found = ditfuse.report(pipeline)
    assert isinstance(found, ditfuse.Report) and found.fallback == 0
    assert found.unpatched == {"Flux2Attention: other code has replaced its forward": 1}
    assert str(found).splitlines() == [
        "ditfuse: 0 fused calls, 0 fallbacks",
        "Parts",
        "  vae: AutoencoderKLFlux2, not patched",
        "  text_encoder: Linear, skipped, because no recipe knows it",
        "  transformer: Flux2Transformer2DModel, 0 fused calls, 0 fallbacks",
        "  image_processor: Flux2ImageProcessor, not patched",
        "Modules left as stock",
        "  1 × Flux2Attention: other code has replaced its forward",
    ]


def test_counting_sees_ops_and_patched_models_and_takes_nothing_from_their_reports(device):
    rig = Rig(SAMPLES["flux2"].small(), device)
    with on_kernels(), ditfuse.counting() as outer:
        ditfuse.silu(rig.noise(4))
        with ditfuse.counting() as inner:
            ditfuse.patch(rig.twin)(**rig.inputs)
            with ditfuse.backend("torch"):
                ditfuse.silu(rig.noise(4))
    assert (outer.fused, inner.fused, ditfuse.report(rig.twin).fused) == (17, 16, 16)
    assert outer.reasons == inner.reasons == {"silu: the backend is set to 'torch'": 1}
    assert str(inner).startswith("ditfuse: 16 fused calls, 1 fallbacks\n  1 × silu")
