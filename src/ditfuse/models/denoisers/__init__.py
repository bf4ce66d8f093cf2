"""Recipes for the models that denoise."""
