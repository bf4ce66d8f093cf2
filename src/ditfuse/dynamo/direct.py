"""Has Inductor's code call our ops and the hidden ones without PyTorch's dispatcher.

Through it, each call would cost the host several times as much as its launch.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, fx
from torch._inductor.codegen import custom_extern_kernel_codegen as codegen
from torch._inductor.virtualized import V

from ditfuse.dynamo import opaque
from ditfuse.runtime.operator import OPERATORS, Operator


def _write_call(node: Any, write_line: Callable[[str], None]) -> None:
    V.graph.wrapper_code.add_import_once(f"from {opaque.__name__} import runners")
    description, tensors, sizes = node.codegen_args()
    write_line(f"{node.get_name()} = runners[{description}]({tensors}, {sizes})")


codegen.CUSTOM_EXTERN_KERNEL_CODEGEN[f"torch.ops.{opaque.EAGER}"] = codegen.CustomCodegen(
    _write_call
)


def _called_directly(op: Operator) -> Callable[..., list[Tensor]]:
    def function(*fields: Any) -> list[Tensor]:
        return op(fields, op.no_outs)

    function.__name__ = op.name  # It tells the hidden calls apart.
    return function


def hide_our_ops(graph: fx.Graph) -> None:
    for op in OPERATORS:
        for node in graph.find_nodes(op="call_function", target=op.registered):
            opaque.hide(node, _called_directly(op), op.call_type(*node.args, **node.kwargs))
