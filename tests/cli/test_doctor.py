import sys

import pytest
import torch
from diffusers.models.transformers.transformer_wan import WanTransformerBlock

from ditfuse.cli import doctor, libraries
from ditfuse.cli.main import main
from ditfuse.runtime.choice import backend
from ditfuse.runtime.step import current_step


def test_shows_versions_paths_and_reducers(capsys):
    assert main(["doctor"]) == 0
    out = capsys.readouterr().out
    assert torch.__version__.split("+")[0] in out
    if torch.cuda.is_available():
        assert (
            out.count("Triton; same bits as PyTorch") == 11 and out.count("matches at width") == 6
        )
    else:
        assert (
            out.count("PyTorch, because the tensors are on cpu") == 11
            and out.count("not checked") == 3
        )


@pytest.mark.parametrize(
    ("fault", "words"), [(lambda y: y + 1, "WRONG RESULT"), (lambda y: 1 / 0, "FAILED")]
)
def test_a_wrong_result_or_an_error_fails(capsys, monkeypatch, fault, words):
    def faulty(x):
        y = doctor.tril(x[:2, :8])
        return [y if current_step().backend == "torch" else fault(y)]

    monkeypatch.setattr(doctor, "_FAMILIES", {"layout": faulty})
    monkeypatch.setattr(doctor, "_REDUCERS", {})
    with backend("triton"):
        assert main(["doctor"]) == 1
    assert words in capsys.readouterr().out


def test_it_checks_every_recipe_and_names_code_that_differs(monkeypatch):
    assert not any("differs" in line for _, line in libraries.findings())
    monkeypatch.setattr(WanTransformerBlock, "forward", lambda self, x: x)
    found = list(libraries.findings())
    assert [name for name, _ in found if name] == ["torch", *libraries.LIBRARIES]
    assert [line for _, line in found if "differs" in line] == [
        "WanTransformerBlock.forward differs, so it runs as stock"
    ]


def test_a_package_is_found_by_its_import_name(monkeypatch):
    monkeypatch.setitem(sys.modules, "tryton", pytest)
    assert doctor._version("tryton") == pytest.__version__
    assert doctor._version("absent") == "not installed"


def test_requiring_kernels_fails_where_pytorch_runs(monkeypatch, capsys):
    monkeypatch.setattr(libraries, "findings", list)
    monkeypatch.setattr(doctor, "_REDUCERS", {})
    monkeypatch.setattr(doctor, "_FAMILIES", {"layout": doctor._FAMILIES["layout"]})
    with backend("torch"):
        assert (main(["doctor"]), main(["doctor", "--require-kernels"])) == (0, 1)
    with backend("triton"):
        assert main(["doctor", "--require-kernels"]) == 0
        monkeypatch.setenv("DITFUSE_DISABLE", "1")
        assert main(["doctor", "--require-kernels"]) == 1
    assert "DITFUSE_DISABLE is set" in capsys.readouterr().out
