import pytest
import torch

from ditfuse.models.vae import blending  # noqa: F401  It ties this file to its recipes.
from ditfuse.patching.patcher import patch
from ditfuse.runtime.choice import backend
from ditfuse.samples.autoencoders import AUTOENCODERS
from tests.support.bits import assert_same_bits
from tests.support.tensors import maker

VAES = ["kl", "flux2", "wan", "qwen-image", "qwen-image-2.1", "hunyuan-video", "ltx2"]


def operators(work):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        result = work()
    return result, sum(event.name == "aten::add" for event in profile.events())


@pytest.mark.parametrize("name", VAES)
def test_each_edge_has_stocks_bits_in_one_sum(name, device, dtype):
    sample, make = AUTOENCODERS[name].small(), maker(device, dtype)
    stock, twin = sample.model(dtype, device), patch(sample.model(dtype, device))
    shape = (1, 3, 9, 13, 23) if len(sample.latent_shape) == 4 else (1, 3, 13, 23)
    methods = [own for own in ("blend_t", "blend_v", "blend_h") if hasattr(stock, own)]
    for method, lines in ((method, lines) for method in methods for lines in (3, 7, 100)):
        a, b = make(*shape), make(*shape).mT.contiguous().mT
        due = getattr(stock, method)(a, b.clone(), lines)
        with torch.no_grad(), backend("torch"):
            got, sums = operators(lambda: getattr(twin, method)(a, b, lines))  # noqa: B023
        assert got is b and sums == 1
        assert_same_bits(got, due)


@pytest.mark.parametrize("other", ["itself", "one sample", "another dtype", "no lines"])
def test_unusual_tiles_are_left_to_stock(other, device):
    sample, results = AUTOENCODERS["kl"].small(), []
    for prepare in (lambda vae: vae, patch):
        vae = prepare(sample.model(torch.bfloat16, device))
        torch.manual_seed(0)
        b = maker(device, torch.bfloat16)(2, 3, 6, 6)
        a = {"itself": b, "one sample": -b[:1], "another dtype": b.float() / 3}.get(other, -b)
        with torch.no_grad(), backend("torch"):
            results.append(vae.blend_v(a, b, 0 if other == "no lines" else 5))
    assert_same_bits(*results)
