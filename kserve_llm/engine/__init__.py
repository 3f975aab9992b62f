"""Tokens: scheduling, the paged cache and the step loop, in a process of their own."""
