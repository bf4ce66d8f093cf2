import contextlib

import torch

matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn


@contextlib.contextmanager
def switched(owner, name, value=True):
    """pytest's own would try to delete the attribute afterwards."""
    usual = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, usual)
