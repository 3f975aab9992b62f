"""transformers' own models, on our matmul and attention."""
