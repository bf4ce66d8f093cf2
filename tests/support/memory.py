import contextlib
import gc

import torch


@contextlib.contextmanager
def memory_cap(room):
    """PyTorch may reserve only so many more bytes of the GPU."""
    gc.collect(), torch.cuda.empty_cache()
    total = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + room) / total)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
