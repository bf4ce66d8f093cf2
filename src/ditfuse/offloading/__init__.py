"""Moves weights between the host and a GPU, at the speed of the link. It knows no recipe."""
