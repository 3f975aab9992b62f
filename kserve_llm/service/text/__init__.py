"""From prompts to tokens, and from tokens to replies."""
