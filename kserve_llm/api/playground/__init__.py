"""A page to try the model in a browser."""
