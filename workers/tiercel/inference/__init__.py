"""Exports a trained model, evaluates it, and samples from it."""
