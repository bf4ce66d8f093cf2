import subprocess
import sys
from unittest.mock import Mock

import diffusers
import pytest
import torch
from PIL import Image

from ditfuse.cli import demo, picture
from ditfuse.cli.main import main
from ditfuse.models.denoisers import flux2
from ditfuse.models.vae import kl
from ditfuse.runtime import gradients
from tests.support.pipeline import tiny_pipeline


def test_says_what_ran(capsys):
    assert main(["demo", "--steps", "2"]) == 0
    out, err = capsys.readouterr()
    for words in (
        "ms text encoder",
        "ms denoising",
        "ms VAE",
        "ms to PIL",
        "picture's bytes identical: yes",
        "speed-up",
        "peak memory",
        "final latents identical: yes",
        "seeded random",
    ):
        assert words in out
    assert ("PyTorch path ran" in out) != torch.cuda.is_available()
    assert "2/2" in err


def test_a_difference_is_said_and_fails(capsys, monkeypatch):
    monkeypatch.setattr(flux2, "gated", lambda x, *others, **options: x)
    assert main(["demo", "--steps", "1"]) == 1
    assert "final latents identical: NO" in capsys.readouterr().out


@pytest.mark.cpu_only("on a GPU it takes the published size")
def test_training_compares_the_weights_that_it_has_changed(capsys, monkeypatch):
    assert main(["demo", "--train", "--steps", "2"]) == 0
    assert "trained weights identical: yes" in capsys.readouterr().out
    backward = gradients._Fused.backward

    def negated(ctx, *given):
        return tuple(None if dx is None else -dx for dx in backward(ctx, *given))

    monkeypatch.setattr(gradients._Fused, "backward", staticmethod(negated))
    assert main(["demo", "--train", "--steps", "1"]) == 1
    assert "trained weights identical: NO" in capsys.readouterr().out


def test_a_difference_in_the_picture_alone_fails_too(capsys, monkeypatch):
    monkeypatch.setattr(kl, "group_norm", lambda x, *others, **options: x)
    assert main(["demo", "--steps", "1"]) == 1
    assert "final latents identical: yes\npicture's bytes identical: NO" in capsys.readouterr().out


def test_a_saved_pipeline_gives_two_equal_pictures(tmp_path, capsys):
    tiny_pipeline().save_pretrained(tmp_path / "model")
    options = [
        "--prompt",
        "a fox",
        "--steps",
        "2",
        "--size",
        "16",
        "--output",
        str(tmp_path / "new"),
    ]
    assert main(["demo", "--model", str(tmp_path / "model"), *options]) == 0
    stock, patched = (Image.open(tmp_path / "new" / f"{name}.png") for name in ("stock", "patched"))
    assert stock.size == (16, 16) and stock.tobytes() == patched.tobytes()
    assert len(set(stock.tobytes())) > 1
    assert "identical: yes" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--train", "--model", "x"], "--train uses random weights"),
        (["--train", "--size", "64"], "--train makes no picture"),
        (["--model", "./missing", "--prompt", "x"], "neither a folder nor a model id"),
        (["--model", "empty", "--prompt", "x"], "it has no model_index.json"),
        (["--model", "broken", "--prompt", "x"], "cannot use broken"),
        (["--model", "empty"], "--model needs --prompt"),
        (["--family", "wan", "--prompt", "x"], "--family makes no picture"),
    ],
)
def test_a_mistake_gets_one_line(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir(), (tmp_path / "broken").mkdir()
    (tmp_path / "broken/model_index.json").write_text("{")
    assert main(["demo", *arguments]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize(
    ("error", "message"),
    [(ValueError("an odd\nsize"), "an odd size"), (torch.OutOfMemoryError(), "does not fit")],
)
def test_a_stock_run_that_fails_gets_one_line(tmp_path, monkeypatch, capsys, error, message):
    pipeline = tiny_pipeline()
    monkeypatch.setattr(picture, "load", lambda source, device: pipeline)
    monkeypatch.setattr(pipeline, "check_inputs", Mock(side_effect=error))
    assert main(["demo", "--model", "tiny", "--prompt", "x", "--output", str(tmp_path)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_an_error_in_the_patched_run_is_not_blamed_on_the_user(tmp_path, monkeypatch):
    monkeypatch.setattr(picture, "load", lambda source, device: tiny_pipeline())
    monkeypatch.setattr(flux2, "gated", Mock(side_effect=ValueError("ours")))
    options = ["--prompt", "x", "--steps", "1", "--size", "16", "--output", str(tmp_path)]
    with pytest.raises(ValueError, match="ours"):
        main(["demo", "--model", "tiny", *options])


def test_a_missing_extra_gets_one_line(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "diffusers", None)
    assert main(["demo"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "needs diffusers" in line and ".[diffusers]" in line


def test_a_modular_pipeline(tmp_path, capsys):
    pipeline, parts = diffusers.Flux2KleinAutoBlocks().init_pipeline(), tiny_pipeline().components
    pipeline.update_components(**parts)
    pipeline.save_pretrained(str(tmp_path / "model"), overwrite_modular_index=True)
    assert not (tmp_path / "model/model_index.json").exists()
    options = ["--prompt", "a fox", "--steps", "1", "--size", "16", "--output", str(tmp_path)]
    assert main(["demo", "--model", str(tmp_path / "model"), *options]) == 0
    out = capsys.readouterr().out
    assert "picture's bytes identical: yes" in out and "ms text encoder" in out
    assert Image.open(tmp_path / "patched.png").size == (16, 16)


def test_other_libraries_load_in_silence():
    code = "from ditfuse.cli import libraries; libraries.load(); import diffusers.models.attention"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


def test_a_bad_memory_or_no_gpu_gets_one_line(monkeypatch, capsys):
    with pytest.raises(SystemExit):
        main(["demo", "--memory", "8"])
    assert "'8' is not a size like 8GiB" in capsys.readouterr().err
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["demo", "--memory", "8GiB"]) == 2
    assert capsys.readouterr().err == "ditfuse: --memory needs a GPU\n"


@pytest.mark.gpu
def test_the_picture_within_a_budget(monkeypatch, capsys):
    monkeypatch.setattr(picture, "with_random_weights", lambda device: tiny_pipeline())
    assert main(["demo", "--memory", "1GiB"]) == 0
    printed = capsys.readouterr().out
    assert "picture's bytes identical: yes" in printed and "Offloaded within 1.00 GiB" in printed
    assert main(["demo", "--memory", "1MiB"]) == 2
    assert "needs" in capsys.readouterr().err


def test_a_family_that_does_not_fit_is_not_sent_to_an_option_that_it_refuses(monkeypatch, capsys):
    monkeypatch.setattr(demo, "on_random_weights", Mock(side_effect=torch.OutOfMemoryError))
    assert main(["demo", "--family", "flux"]) == 2
    assert capsys.readouterr().err.endswith("; --family wan is the smallest\n")
