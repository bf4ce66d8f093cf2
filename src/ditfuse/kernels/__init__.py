"""Triton only: the kernel templates, and the stages and reducers that they share."""
