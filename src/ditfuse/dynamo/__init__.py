"""`torch.compile(model, backend="ditfuse")`: any model's glue, fused with eager's bits.

An installed ditfuse is found through its entry point. Importing this package serves a checkout too.
"""

import sys
from importlib.metadata import EntryPoint

_ENTRY = EntryPoint("ditfuse", "ditfuse.dynamo.backend:compile_graph", "torch_dynamo_backends")


def _register() -> None:
    registry = sys.modules.get("torch._dynamo.backends.registry")
    getattr(registry, "_BACKENDS", {}).setdefault(_ENTRY.name, _ENTRY)


class _WhileDynamoLoads:
    """Loading Dynamo takes seconds, so we wait for other code to do it. This finds no module."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        if name.startswith("torch._dynamo."):
            _register()


_register()
sys.meta_path.insert(0, _WhileDynamoLoads())
