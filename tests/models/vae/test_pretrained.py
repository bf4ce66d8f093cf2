"""Trained weights on a photograph: the US Navy's portrait of Grace Hopper, from matplotlib."""

import copy

import pytest
import torch
from diffusers import AutoencoderKL
from diffusers.image_processor import VaeImageProcessor
from matplotlib import cbook
from PIL import Image

from ditfuse.models.vae import kl  # noqa: F401  It ties this file to its recipes.
from ditfuse.patching.patcher import patch
from ditfuse.patching.reporting import report
from ditfuse.runtime.choice import backend
from tests.support.bits import assert_same_bits
from tests.support.pretrained import downloaded


@pytest.fixture(scope="module")
def trained():
    return AutoencoderKL.from_pretrained(downloaded("stabilityai/sd-vae-ft-mse"))


def photograph(height, width):
    picture = Image.open(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))
    return VaeImageProcessor().preprocess(picture, height, width)


def round_trip(vae, pixels):
    moments = vae.encode(pixels).latent_dist
    return moments.parameters, vae.decode(moments.mode()).sample


def compared(stock, pixels, tiled, calls):
    """The report of a patched copy, whose every call has stock's bits."""
    stock.enable_tiling() if tiled else stock.disable_tiling()
    twin = patch(copy.deepcopy(stock))
    with torch.no_grad():
        due = round_trip(stock, pixels)
        for _ in range(calls):
            assert_same_bits(round_trip(twin, pixels), due)
    # It is the photograph again, and no noise.
    assert torch.corrcoef(torch.stack([due[1].flatten(), pixels.flatten()]).float())[0, 1] > 0.7
    return report(twin)


@pytest.mark.gpu
@pytest.mark.parametrize("tiled", [False, True], ids=["whole", "tiled"])
def test_a_photograph_has_stocks_bits_on_the_kernels(trained, dtype, tiled):
    stock, pixels = copy.deepcopy(trained).to("cuda", dtype), photograph(600, 512).to("cuda", dtype)
    assert stock.tile_sample_min_size < 512
    counts = compared(stock, pixels, tiled, calls=2)
    assert counts.fused > 100 and counts.reasons == {}


@pytest.mark.cpu_only("a GPU runs it at its full size")
@pytest.mark.parametrize("tiled", [False, True], ids=["whole", "tiled"])
def test_a_small_photograph_has_stocks_bits_on_the_recipes(trained, tiled):
    stock = copy.deepcopy(trained)
    stock.tile_sample_min_size, stock.tile_latent_min_size = 32, 4
    with backend("torch"):
        counts = compared(stock, photograph(48, 24), tiled, calls=1)
    assert {reason.partition(": ")[2] for reason in counts.reasons} == {
        "the backend is set to 'torch'"
    }
