"""Optimizers over a sharded model."""
