"""Counts Python frames, which is what a step costs the host beside its launches."""

import contextlib
import re
import sys
from collections import Counter, defaultdict
from unittest import mock

import torch
from torch import nn

from ditfuse.patching.forwards import MARK
from ditfuse.patching.reporting import report
from ditfuse.runtime.operator import OPERATORS
from ditfuse.runtime.step import within


def _frames_in_blocks(run, blocks):
    """For each class of block, the functions that its blocks call in a warm `run()`, with counts.

    One function that does nothing stands for each launcher, as a GPU's takes one frame.
    """
    counts, inside = defaultdict(Counter), []

    def watch(frame, event, _):
        if event == "call":
            is_call = frame.f_code is nn.Module.__call__.__code__
            if not inside and is_call and frame.f_locals["self"] in blocks:
                inside.extend([frame, counts[type(frame.f_locals["self"]).__name__]])
            if inside:
                inside[1][f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}"] += 1
        elif event == "return" and inside and frame is inside[0]:
            inside.clear()

    with contextlib.ExitStack() as stack:
        for operator in OPERATORS:  # A route keeps its launcher, so these are kept apart.
            stack.enter_context(mock.patch.object(operator, "routes", {}))
        stack.enter_context(within(backend="triton", divert=lambda launch: None))
        stack.enter_context(torch.no_grad())
        run(), run()
        sys.setprofile(watch)
        try:
            run()
        finally:
            sys.setprofile(None)
    return counts


def assert_fewer_frames(stock, twin, inputs):
    """In each kind of block or layer that the patched twin has a recipe for."""
    marked = {type(module) for module in twin.modules() if MARK in vars(module)}
    blocks = {cls for cls in marked if re.search("Block|[DE][en]coderLayer", cls.__name__)}

    def frames(model):
        own = {module for module in model.modules() if type(module) in blocks}
        return _frames_in_blocks(lambda: model(**inputs), own)

    ours, theirs = frames(twin), frames(stock)
    assert ours.keys() == theirs.keys() != set() and report(twin).reasons == {}
    for block, counts in theirs.items():
        unpatched = sum(n for name, n in counts.items() if not name.startswith("ditfuse."))
        assert ours[block].total() < unpatched, (block, ours[block])
