import sys

import pytest
import torch

from ditfuse.ops.activation import silu
from ditfuse.runtime.choice import backend


@pytest.mark.smoke
@pytest.mark.skipif("tests.support.bounds" not in sys.modules, reason="that plugin is not loaded")
def test_the_plugin_sees_a_read_past_the_end():
    x = torch.ones(4, 64)
    with backend("triton"):
        silu(x)
        x.untyped_storage().resize_(x.nbytes - 4)
        with pytest.raises(Exception, match="out of bounds"):
            silu(x)
