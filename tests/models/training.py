"""A training step of a stock model and of its patched twin, which must agree in every bit."""

import contextlib
import copy
from unittest import mock

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map_only

from ditfuse.models.linear import lora_node
from ditfuse.ops.low_rank.backward import product
from ditfuse.patching.reporting import report
from ditfuse.samples.training import deterministic, trained, with_trainable_lora
from tests.models.rig import on_kernels, tensors_of
from tests.support.bits import assert_same_bits, differs
from tests.support.cuda_autocast import with_cudas_lists
from tests.support.tensors import real_strides


def with_lora(model, **options):
    with_trainable_lora(model, **{"r": 4, "lora_alpha": 6} | options)


class BackwardLayouts(torch.overrides.TorchFunctionMode):
    """Records the layouts by which a GPU picks the kernels of a backward pass."""

    def __init__(self, model):
        super().__init__()
        bases = {name: p for name, p in model.named_parameters() if "lora" not in name}
        self.names = {id(p): name for name, p in bases.items()}
        self.by_address = {p.data_ptr(): name for name, p in bases.items()}
        self.seen = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        y, operands = function(*args, **kwargs or {}), [*args, *(kwargs or {}).values()]
        if function is F.linear and y.requires_grad and (name := self.names.get(id(args[1]))):
            y.register_hook(lambda dy: self._note(name, dy.reshape(-1, dy.shape[-1])))
        elif function is F.scaled_dot_product_attention and y.requires_grad:
            self._note("attention's inputs", *operands[:3])
            y.register_hook(lambda dy: self._note("attention's gradient", dy))
        return y

    def product(self, dy, operand):
        """A LoRA's node takes its base layer's gradient itself, and by this function."""
        if name := self.by_address.get(operand.data_ptr()):
            self._note(name, dy)
        return product(dy, operand)

    def _note(self, name, *tensors):
        self.seen.append((name, [*map(real_strides, tensors)]))


@contextlib.contextmanager
def training(widens_rms=True):
    with on_kernels(), torch.enable_grad(), with_cudas_lists(widens_rms), deterministic():
        yield


def forward(model, inputs, autocast=None):
    device = tensors_of(inputs)[0].device.type
    with torch.autocast(device, autocast, autocast is not None):
        return tensors_of(model(**inputs))


def loss_of(model, inputs):
    return forward(model, inputs, torch.bfloat16)[0].float().square().sum()


def step(model, inputs, autocast=None):
    """The results, every gradient by its name, and the layouts of the backward pass."""

    def leaf(x):
        return x.requires_grad_(x.is_floating_point() and x.dim() > 2)

    inputs = tree_map_only(torch.Tensor, leaf, copy.deepcopy(inputs))
    torch.manual_seed(2)
    with BackwardLayouts(model) as layouts:
        outputs = forward(model, inputs, autocast)
    with mock.patch.object(lora_node, "product", layouts.product):
        torch.autograd.backward(outputs, [torch.randn(y.shape).to(y) for y in outputs])
    named = [*model.named_parameters(), *enumerate(tensors_of(inputs))]
    return outputs, {name: x.grad for name, x in named if x.grad is not None}, layouts.seen


def assert_same_step(rig, autocast=None):
    """Inside `training`. Returns the twin's results."""
    before = report(rig.twin).fused + report(rig.twin).fallback
    (due, due_gradients, due_layouts), (got, gradients, layouts) = (
        step(model, rig.inputs, autocast) for model in (rig.stock, rig.twin)
    )
    assert_same_bits(got, due)
    assert gradients.keys() == due_gradients.keys()
    assert [name for name, due in due_gradients.items() if differs(gradients[name], due)] == []
    assert all(gradient.isfinite().all() for gradient in gradients.values())
    assert any(gradient.any() for gradient in gradients.values())
    assert layouts == due_layouts
    assert report(rig.twin).fused + report(rig.twin).fallback > before
    return got


def train(model, inputs, steps, autocast=None, micro_batches=1, scaler=None, module=None):
    """The weights after so many steps of AdamW. A `module` that wraps the model is called."""
    optimiser = torch.optim.AdamW(weights := trained(model), 1e-3)
    scaler = scaler or torch.amp.GradScaler(enabled=False)
    torch.manual_seed(3)
    for _ in range(steps):
        for _ in range(micro_batches):
            outputs = forward(module or model, inputs, autocast)
            loss = sum(F.mse_loss(y.float(), torch.randn(y.shape).to(y.device)) for y in outputs)
            scaler.scale(loss).backward()
        with torch._C.DisableTorchFunction():  # The optimiser needs no model of arithmetic.
            scaler.step(optimiser)
        scaler.update()
        optimiser.zero_grad()
    return weights


def assert_same_weights(rig, steps, autocast=None, **options):
    before = [weight.clone() for weight in trained(rig.twin)]
    due, got = (
        train(model, rig.inputs, steps, autocast, **copy.deepcopy(options))
        for model in (rig.stock, rig.twin)
    )
    assert_same_bits(got, due)
    assert all(weight.isfinite().all() for weight in got)
    assert not all(map(torch.equal, got, before))
