"""Recipes for VAEs. They work on `Map`s, which put off the glue until a convolution needs it."""
