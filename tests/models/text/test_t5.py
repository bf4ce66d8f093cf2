from ditfuse.models.text import t5, umt5  # noqa: F401  It ties this file to its recipes.
from ditfuse.patching.family import TABLE
from ditfuse.patching.search import family_in
from ditfuse.samples.text_encoders import TEXT_ENCODERS
from tests.models.text.contract import Contract, assert_same


class TestT5(Contract):
    family, sample = family_in(TABLE["text.t5"]), TEXT_ENCODERS["t5"]


class TestUMT5(Contract):
    family, sample = umt5.FAMILY, TEXT_ENCODERS["umt5"]

    def test_the_layers_share_their_buckets(self, device, monkeypatch):
        log, logarithms = umt5.torch.log, []
        monkeypatch.setattr(umt5.torch, "log", lambda x: logarithms.append(x) or log(x))
        assert_same(*self.pair(device), **self.sample.inputs(40, device))
        assert len(logarithms) == 2 + 1
