"""The layout of a run folder. No other package knows its file names, and nothing here imports torch."""
