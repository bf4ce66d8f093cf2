"""One file of recipes for each family. They use the ops, and no Triton."""
