"""Describes each kind of block and optimizer to the spec, the plan and exports: its checks, sizes and costs.

Only `hosting` and `trials` import torch.
"""
