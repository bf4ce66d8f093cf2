"""The low-rank template: a LoRA's small products, and the sums that take them."""
