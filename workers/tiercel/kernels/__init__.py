"""Griffin's operations: a plain reference beside each fast version. Tensors are [time, batch, ...].

The compiled kernels are torch operators with shapes of their own, so torch.compile calls them without a graph break.
"""
