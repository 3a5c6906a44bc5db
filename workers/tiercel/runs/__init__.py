"""The format of a run folder. Nothing here imports torch."""
