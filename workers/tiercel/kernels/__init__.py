"""Griffin's operations: a plain reference beside each fast version. Tensors are [time, batch, ...]."""
