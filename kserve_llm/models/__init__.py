"""Layers: the ways to run a model's weights."""
