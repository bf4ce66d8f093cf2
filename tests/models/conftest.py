import pytest
import torch


@pytest.fixture(autouse=True)
def _large_tiles(monkeypatch):
    """The interpreter's time goes by programs. The ops' own tests use the real tiles."""
    if not torch.cuda.is_available():
        for module in ("runtime.launch", "ops.reduction", "ops.head"):
            monkeypatch.setattr(f"ditfuse.{module}.TILE_ELEMENTS", 2**14)
