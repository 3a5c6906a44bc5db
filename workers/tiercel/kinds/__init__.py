"""Kinds of block and of optimizer. Each says what a spec, a plan and an export need to know, with no torch."""
