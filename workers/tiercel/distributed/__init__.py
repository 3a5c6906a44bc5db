"""Parallelism: process groups, tensors' placements, data parallelism and pipeline schedules."""
