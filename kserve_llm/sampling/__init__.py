"""From logits to tokens: penalties, grammars, processors and the draw."""
