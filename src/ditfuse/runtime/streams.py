"""Keeps a thread on its own stream. On another, its later work would race with other threads'."""

from contextlib import AbstractContextManager

import torch


def callers_stream(device: torch.device) -> AbstractContextManager[None]:
    """Around a change of stream, whose own end Ctrl-C can cut short."""
    return torch.cuda.stream(torch.cuda.current_stream(device))
