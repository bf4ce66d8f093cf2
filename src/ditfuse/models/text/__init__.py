"""Recipes for the text encoders of transformers. The host sets their pace, so launches count."""
