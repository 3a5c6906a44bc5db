"""Imports the worker in less time, which every start and restart waits for. Only for a process that is all ours."""

import gc
from importlib import import_module
from unittest import mock

gc.disable()  # imports make millions of objects that all stay
try:
    import torch

    # megatron-core wraps functions that Tiercel never calls in torch.compile, and that loads the compiler.
    with mock.patch.object(torch, "compile", lambda function=None, **_: function or (lambda later: later)):
        import_module("megatron.core")
    import_module("tiercel.training.worker")
finally:
    gc.freeze()
    gc.enable()
