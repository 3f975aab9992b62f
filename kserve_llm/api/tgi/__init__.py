"""The routes of Text Generation Inference, with the fields that LoRAX adds."""
