"""Files: the hub, folders and text. Nothing here imports torch."""
