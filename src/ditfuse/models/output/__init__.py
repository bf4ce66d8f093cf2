"""Recipes for what a pipeline does with its decoded pictures."""
