"""The ops of the row template: norms, modulation and gated residuals."""
