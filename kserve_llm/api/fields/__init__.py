"""Request fields that several dialects spell alike."""
