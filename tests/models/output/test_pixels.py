import copy
import types

import numpy as np
import pytest
import torch
from diffusers.image_processor import VaeImageProcessor
from diffusers.video_processor import VideoProcessor

from ditfuse.models.output.pixels import FAMILY
from ditfuse.patching.patcher import patch, unpatch
from ditfuse.patching.reporting import report
from ditfuse.samples.autoencoders import AUTOENCODERS
from ditfuse.samples.pipeline import klein
from tests.models.rig import on_kernels


def pipeline_with(processor):
    vae = AUTOENCODERS["kl"].small().model(torch.bfloat16, "cpu")
    return patch(types.SimpleNamespace(components={"vae": vae}, processor=copy.deepcopy(processor)))


def contents(pictures):
    return [(picture.mode, picture.size, picture.tobytes()) for picture in pictures]


def test_recipes_know_the_installed_code():
    assert not FAMILY.blocks[0].outdated()


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_pictures_have_stocks_bytes(device, dtype, channels):
    x, stock = torch.randn(2, channels, 9, 14).to(device, dtype), VaeImageProcessor()
    pipeline = pipeline_with(stock)
    with on_kernels():
        assert contents(pipeline.processor.postprocess(x)) == contents(stock.postprocess(x))
    assert (report(pipeline).fused, report(pipeline).reasons) == (1, {})


def test_frames_have_stocks_bytes(device):
    x, stock = torch.randn(2, 3, 4, 6, 10).to(device, torch.bfloat16), VideoProcessor()
    pipeline = pipeline_with(stock)
    with on_kernels():
        got, due = (p.postprocess_video(x, "pil") for p in (pipeline.processor, stock))
        assert np.array_equal(*(p.postprocess_video(x, "np") for p in (pipeline.processor, stock)))
    assert list(map(contents, got)) == list(map(contents, due))
    assert (report(pipeline).fused, report(pipeline).reasons) == (2, {})


@pytest.mark.parametrize("odd", [torch.nan, -0.5, 1.5])
def test_values_without_a_byte_are_left_to_numpy(device, odd, recwarn):
    x, stock = torch.rand(1, 3, 4, 4, device=device), VaeImageProcessor(do_normalize=False)
    x[0, 1, 2, 3] = odd
    pipeline = pipeline_with(stock)
    with on_kernels():
        got = pipeline.processor.postprocess(x)
    assert any("invalid value" in str(w.message) for w in recwarn) == np.isnan(odd)
    assert contents(got) == contents(stock.postprocess(x))
    assert report(pipeline).fused == 0


def test_a_subclass_keeps_its_own_conversion(device):
    class Inverting(VaeImageProcessor):
        @staticmethod
        def numpy_to_pil(images):
            return VaeImageProcessor.numpy_to_pil(1 - images)

    x, pipeline = torch.randn(1, 3, 4, 4, device=device), pipeline_with(Inverting())
    with on_kernels():
        assert contents(pipeline.processor.postprocess(x)) == contents(Inverting().postprocess(x))
    assert list(report(pipeline).reasons) == ["Inverting: its class has a conversion of its own"]


def test_a_whole_picture_has_stocks_bytes(device):
    pipeline = klein(torch.bfloat16, device, small=True)

    def draw():
        with on_kernels():
            options = {"num_inference_steps": 1, "max_sequence_length": 16}
            return contents(pipeline(prompt="a fox", generator=torch.manual_seed(0), **options)[0])

    due, attributes = draw(), sorted(vars(pipeline.image_processor))
    patch(pipeline)
    assert draw() == due
    parts = [
        report(part).fused for part in (pipeline.text_encoder, pipeline.transformer, pipeline.vae)
    ]
    assert min(parts) > 0
    assert (report(pipeline).fused, report(pipeline).reasons) == (sum(parts) + 1, {})
    assert sorted(vars(unpatch(pipeline).image_processor)) == attributes
