"""Kernels in Triton. Offsets are 64-bit, and no sum uses atomics, so every run rounds the same way."""
