"""`make gpu-check`: what can be learnt from a GPU that is borrowed for minutes. docs/gpu.md describes it."""
