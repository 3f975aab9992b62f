"""The engine's process, and the server's socket to it."""
