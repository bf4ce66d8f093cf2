"""What the recipes share: norms, the steps of a block, attention and positions."""
