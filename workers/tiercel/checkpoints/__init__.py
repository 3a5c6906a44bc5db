"""Tensors into and out of a checkpoint, on any layout."""
