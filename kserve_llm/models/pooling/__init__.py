"""Models that read a whole text and give one vector: an embedding, or the logits of a classifier."""
