import pytest
import torch

from ditfuse.cli import doctor
from ditfuse.cli.main import main
from ditfuse.runtime.choice import backend, current_backend


def test_shows_versions_paths_and_reducers(capsys):
    assert main(["doctor"]) == 0
    out = capsys.readouterr().out
    assert torch.__version__.split("+")[0] in out
    if torch.cuda.is_available():
        assert out.count("Triton; same bits as PyTorch") == 6 and out.count("matches at width") == 6
    else:
        assert (
            out.count("PyTorch, because the tensors are on cpu") == 6
            and out.count("not checked") == 3
        )


@pytest.mark.parametrize(
    ("fault", "words"), [(lambda y: y + 1, "WRONG RESULT"), (lambda y: 1 / 0, "FAILED")]
)
def test_a_wrong_result_or_an_error_fails(capsys, monkeypatch, fault, words):
    def faulty(x):
        y = doctor.tril(x[:2, :8])
        return [y if current_backend.get() == "torch" else fault(y)]

    monkeypatch.setattr(doctor, "_FAMILIES", {"layout": faulty})
    monkeypatch.setattr(doctor, "_REDUCERS", {})
    with backend("triton"):
        assert main(["doctor"]) == 1
    assert words in capsys.readouterr().out
