"""LoRA adapters in the engine's memory."""
