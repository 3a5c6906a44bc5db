"""How a run lies in a store. No other package knows the name of a file in it, and nothing here imports torch."""
