"""The machine: its cores, its memory and child processes. Nothing here imports torch."""
