"""Finding LoRA adapters, and choosing which of them are in the engine's memory."""
