"""Imports the worker in less time, which every start and restart waits for. Only for a process that is all ours."""

import gc
from importlib import import_module

from tiercel.megatron.importing import import_megatron_quickly

gc.disable()  # imports make millions of objects that all stay
try:
    import_megatron_quickly()
    import_module("tiercel.training.worker")
finally:
    gc.freeze()
    gc.enable()
