"""Griffin's operations: a plain reference beside each fast version. Tensors are [time, batch, ...].

The compiled kernels are custom ops with fake implementations, so torch.compile calls them without a graph break.
"""
