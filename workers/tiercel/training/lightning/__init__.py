"""The Lightning module, strategy and callback, for a job and for a Trainer of your own."""
