"""Builds a `tokenizers.Tokenizer` for a checkpoint that has no tokenizer.json."""
