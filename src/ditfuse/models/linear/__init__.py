"""Recipes for the layers that other libraries put in the place of a plain linear."""
