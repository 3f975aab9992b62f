"""Sharing slots, blocks and the reading of prompts among tenants, and among each one's requests."""
