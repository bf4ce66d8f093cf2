"""A model of CUDA's autocast: the CPU's, with the lists that this build's header gives CUDA."""

import contextlib
import functools
import re
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch._C import DispatchKey, DispatchKeySet, _dispatch_has_kernel_for_dispatch_key
from torch.utils._pytree import tree_map_only

from ditfuse.patching import autocast

POLICIES = {}
"""While the model is on, each listed operator's dtype. None is the autocast's own."""
_kept = {}
"""The casts of weights, which last until the outermost autocast ends."""


@functools.cache
def _listed(name):
    header = Path(torch.__file__).with_name("include") / "ATen" / "autocast_mode.h"
    body = re.search(rf"#define AT_FORALL_{name}\(_\)((?:.*\\\n)*.*)", header.read_text())[1]
    return [".".join(filter(None, op)) for op in re.findall(r"_\((\w+)(?:, (\w+))?\)", body)]


@functools.cache
def _only_the_cpus():
    names = (name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::"))
    has = _dispatch_has_kernel_for_dispatch_key
    return [name for name in names if has(name, "AutocastCPU") and not has(name, "AutocastCUDA")]


def cast(dtype, operands):
    def one(x):
        if not x.is_floating_point() or x.dtype == torch.float64:
            return x
        is_weight = x.dtype == torch.float32 and x.requires_grad and x.is_leaf and x._base is None
        if dtype or not (is_weight and torch.is_autocast_cache_enabled()):
            return x.to(dtype or torch.get_autocast_dtype("cpu"))
        if x not in _kept:
            with torch.enable_grad():
                _kept[x] = x.to(torch.get_autocast_dtype("cpu"))
        return _kept[x]

    return tree_map_only(torch.Tensor, one, operands)


def _casting(name, dtype, /, *args, **kwargs):
    packet, _, overload = name.partition(".")
    with torch._C._ExcludeDispatchKeyGuard(DispatchKeySet(DispatchKey.AutocastCPU)):
        args, kwargs = cast(dtype, (args, kwargs))
        return getattr(getattr(torch.ops.aten, packet), overload or "default")(*args, **kwargs)


@contextlib.contextmanager
def with_cudas_lists(widens_rms=True):
    """Before PyTorch 2.12, `rms_norm` is on none of them. A GPU needs no model."""
    if torch.cuda.is_available() or POLICIES:
        yield
        return
    wide = {*_listed("FP32"), *_listed("FP32_SET_OPT_DTYPE"), "rms_norm"}
    POLICIES.update(dict.fromkeys(_listed("LOWER_PRECISION_FP")))
    POLICIES.update(dict.fromkeys(wide - (set() if widens_rms else {"rms_norm"}), torch.float32))
    autocast.widened.cache_clear()
    forgetting = mock.patch.object(torch, "clear_autocast_cache", _kept.clear)
    with forgetting, torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for name in _only_the_cpus():
                library.impl(name, torch.library.fallthrough_kernel, "AutocastCPU")
            for name, dtype in POLICIES.items():
                library.impl(name, functools.partial(_casting, name, dtype), "AutocastCPU")
        try:
            yield
        finally:
            POLICIES.clear()
            autocast.widened.cache_clear()


@contextlib.contextmanager
def cudas_autocast(device, dtype=torch.bfloat16, widens_rms=True):
    with with_cudas_lists(widens_rms), torch.autocast(device, dtype):
        yield


BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
mixed_precisions = pytest.mark.parametrize(
    ("weights", "products", "widens_rms"),
    [
        pytest.param(BF16, BF16, True, id="bf16", marks=pytest.mark.essential),
        pytest.param(FP32, FP16, False, id="fp32 as fp16 before 2.12"),
        pytest.param(BF16, BF16, False, id="bf16 before 2.12", marks=pytest.mark.slow),
        pytest.param(FP32, BF16, True, id="fp32 as bf16", marks=pytest.mark.slow),
        pytest.param(FP16, FP16, True, id="fp16", marks=pytest.mark.slow),
        pytest.param(BF16, FP16, True, id="bf16 as fp16", marks=pytest.mark.slow),
    ],
)
