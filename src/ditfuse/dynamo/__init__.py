"""`torch.compile(model, backend="ditfuse")`: any model's glue, fused with eager's bits."""
