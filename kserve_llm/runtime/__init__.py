"""Tensors: loading a model and running a batch through it."""
