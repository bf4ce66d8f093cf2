"""Random changes to a model and its inputs, of the kinds that users make."""

import copy
import functools

import torch
from torch import nn

from tests.models.rig import tensors_of
from tests.support.tensors import real_strides

DTYPES = [torch.bfloat16, torch.float16, torch.float32, torch.float64]
EDITS = {
    "scale": lambda y: y * 0.75,
    "first sample": lambda y: y[:1],
    "transposed": lambda y: y.mT.contiguous().mT,
    **{str(dtype): functools.partial(torch.Tensor.to, dtype=dtype) for dtype in DTYPES},
}


def _cast_input(module, arguments):
    return arguments[0].to(module.weight.dtype), *arguments[1:]


def cast_inputs_of_linears(model):
    """What lets a model with weights of several dtypes run."""
    for module in model.modules():
        if isinstance(module, (nn.Linear, nn.Conv2d, nn.Conv3d)):
            module.register_forward_pre_hook(_cast_input)


def _inside_blocks(model):
    """The blocks, and the modules in them that can be called."""
    return [
        name
        for name, module in model.named_modules()
        if "".join(name.split(".")[1:2]).isdigit()
        and "embedder" not in name
        and not isinstance(module, nn.ModuleList)
    ]


def one_sample(key, model, inputs):
    inputs[key] = inputs[key][:1]


def other_dtype(name, dtype, model, inputs):
    model.get_submodule(name).to(dtype)


def hook(name, edit, model, inputs):
    def record_and_edit(module, arguments, output):
        tensors = tensors_of(output)
        module.seen += [(tensor.clone(), real_strides(tensor)) for tensor in tensors]
        if isinstance(output, torch.Tensor):
            return EDITS[edit](output)
        return type(output)(EDITS[edit](y) if y is tensors[-1] else y for y in output)

    model.get_submodule(name).seen = []
    model.get_submodule(name).register_forward_hook(record_and_edit)


def draw(random, model, inputs):
    names = _inside_blocks(model)
    depth = sorted({name.count(".") for name in names})[1]  # The blocks' own children.
    shallow = [name for name in names if name.count(".") == depth]
    batched = [
        key for key, x in inputs.items() if isinstance(x, (torch.Tensor, list)) and len(x) == 2
    ]
    return random.choice(
        [
            functools.partial(one_sample, random.choice(batched)),
            functools.partial(
                other_dtype, random.choice(random.choice([shallow, names])), random.choice(DTYPES)
            ),
            functools.partial(
                hook, random.choice(random.choice([shallow, names])), random.choice(list(EDITS))
            ),
        ]
    )


def mutated(model, inputs, mutations):
    model, inputs = copy.deepcopy(model), dict(inputs)
    for mutation in mutations:
        mutation(model, inputs)
    return model, inputs


def seen_by_hooks(model):
    return [entry for module in model.modules() for entry in vars(module).get("seen", ())]


class Layouts(torch.overrides.TorchFunctionMode):
    """Records the layouts by which a GPU picks its products and attention, for a CPU to check."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        operands = [*args, *(kwargs or {}).values()]
        if function is nn.functional.linear:
            self.seen.append(real_strides(operands[0]))
        elif function is nn.functional.scaled_dot_product_attention:
            self.seen.append([x.stride(-1) == 1 for x in operands[:3]])
        return function(*args, **(kwargs or {}))
