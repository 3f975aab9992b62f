"""Text: requests are checked and tokenized here, and tokens become replies."""
