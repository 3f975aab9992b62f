"""Encoding images beside the steps, and giving each step its rows of them."""
