"""Request fields that several dialects share, and the base classes of every schema."""
