"""Tokens, their order, and their division among steps and ranks."""
