"""Whether a user can find out what has happened."""

import logging
import warnings

import diffusers
import pytest
import torch

from ditfuse.patching.forwards import MARK, stock_of
from ditfuse.patching.patcher import patch
from ditfuse.patching.reporting import report
from ditfuse.runtime.choice import backend
from ditfuse.runtime.step import counting
from ditfuse.samples.denoisers import SAMPLES
from tests.models.rig import Rig
from tests.support.bits import assert_same_bits
from tests.support.pipeline import tiny_pipeline


@pytest.fixture
def rig(device):
    return Rig(SAMPLES["flux2"].small().shallow(1), device)


def test_an_unknown_denoiser_warns_once_and_points_to_the_backend():
    pipeline = tiny_pipeline()
    with torch.device("meta"):
        pipeline.transformer = diffusers.MochiTransformer3DModel(num_layers=1)
    with pytest.warns(
        RuntimeWarning, match=r'MochiTransformer3DModel.*backend="ditfuse"'
    ) as caught:
        patch(patch(pipeline))
    assert len(caught) == 1 and MARK in vars(pipeline.vae)
    ((reason, count),) = report(pipeline).unpatched.items()
    assert reason.startswith("MochiTransformer3DModel: no recipe") and count == 1
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        patch(tiny_pipeline())


def test_a_forward_that_never_reaches_ours_is_reported(rig):
    block = rig.twin.transformer_blocks[0]
    patch(rig.twin)
    stock = type(block).forward.__wrapped__
    block.forward = lambda *args, **kwargs: stock(block, *args, **kwargs)
    rig.assert_same()
    assert report(rig.twin).unpatched == {
        "Flux2TransformerBlock: other code has replaced its forward": 1
    }


def test_a_wrapped_forward_that_keeps_steps_from_replay_is_reported(rig):
    stock = stock_of(type(rig.twin).forward)  # Another patched model may have put ours there.
    rig.twin.forward = lambda **kwargs: stock(rig.twin, **kwargs)
    patch(rig.twin, graphs=True)
    rig.assert_same()
    assert [*report(rig.twin).unreplayed] == [
        "Flux2Transformer2DModel: other code has wrapped its forward"
    ]


def test_reset_starts_the_counts_anew(rig):
    rig.assert_all_fused()
    first = report(rig.twin, reset=True)
    assert first.fused > 0 == report(rig.twin).fused
    rig.assert_same()
    assert report(rig.twin) == first


def test_causes_go_to_the_logger(rig, caplog):
    patch(rig.twin).transformer_blocks[0].norm1.register_forward_hook(lambda *_: None)
    with caplog.at_level(logging.DEBUG, "ditfuse"):
        rig.assert_same()
    (cause,) = report(rig.twin).reasons
    assert [(own.name, own.levelname, own.message) for own in caplog.records] == [
        ("ditfuse", "DEBUG", cause)
    ]


def test_the_switch_in_the_environment_leaves_everything_to_stock(rig, monkeypatch):
    before = patch(Rig(rig.sample, rig.device).twin)
    monkeypatch.setenv("DITFUSE_DISABLE", "1")
    assert MARK not in vars(patch(rig.twin))
    with torch.no_grad(), backend("triton"), counting() as counts:
        assert_same_bits(before(**rig.inputs), rig.stock(**rig.inputs))
    assert counts.fused == 0
    assert counts.reasons == {"Flux2Transformer2DModel: DITFUSE_DISABLE is set": 1}
