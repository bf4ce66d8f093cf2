"""Published weights."""

import pytest
from huggingface_hub import snapshot_download


def downloaded(name):
    """Its folder. The test is skipped where it cannot be had."""
    try:
        return snapshot_download(name, allow_patterns=["*.json", "*.safetensors"])
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded ({type(error).__name__})")
