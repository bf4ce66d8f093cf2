"""The patching mechanism: finding blocks, swapping forwards and guarding recipes."""
