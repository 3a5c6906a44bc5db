"""Sees every operator, Triton launch, collective and host-device sync, and enters them in a ledger."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
import triton
from torch import Tensor
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._library.custom_ops import OPDEFS
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from benchmarks.step_counts.ledger import Entry, Ledger, calling_function
from null_driver.calls import on_sync

_MATMULS = {"addmm", "addmm_", "baddbmm", "baddbmm_", "mm", "bmm", "mv", "dot", "_scaled_mm", "_grouped_mm"}
_MATMULS |= {"_scaled_grouped_mm_v2"}
_LAUNCH_NOTHING = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view"}
_IGNORE_THEIR_FIRST = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}
_OVERWRITE_THEIR_FIRST = {"copy_", "fill_", "zero_"}
_READ_WHAT_THEY_PICK = {"embedding", "index", "index_select", "gather"}
_BAGS = {"_embedding_bag", "_embedding_bag_forward_only"}


class WrongOnGpu(RuntimeError):
    """CUDA would accept this call, and give a wrong result."""

    def __init__(self, what: str) -> None:
        super().__init__(f"{what}, in {calling_function()}")


def tensors_in(value: Any) -> list[Tensor]:
    """List the tensors in a value, which may be a nested list or tuple."""
    if isinstance(value, Tensor):
        return [value]
    return [tensor for item in value for tensor in tensors_in(item)] if isinstance(value, list | tuple) else []


def _bytes(*values: Any) -> int:
    """Count the bytes of the CUDA tensors among the values. A broadcast dimension counts once."""
    total = 0
    for tensor in tensors_in(values):
        if not (tensor.is_cuda and tensor.numel()):
            continue
        size = tensor.element_size()
        for length, stride in zip(tensor.shape, tensor.stride(), strict=True):
            size *= length if stride else 1
        total += size
    return total


def _written(operator: Any, args: tuple, kwargs: dict) -> Iterator[Tensor]:
    for index, argument in enumerate(operator._schema.arguments):
        if argument.alias_info and argument.alias_info.is_write:
            yield from tensors_in(args[index] if index < len(args) else kwargs.get(argument.name))


def _traffic(name: str, args: tuple, kwargs: dict, outputs: list[Tensor]) -> int:
    """Estimate the bytes that an operator reads and writes."""
    read = [*args, *(value for key, value in kwargs.items() if key != "out")]
    if name in _IGNORE_THEIR_FIRST or name in _OVERWRITE_THEIR_FIRST or kwargs.get("beta") == 0:
        read = read[1:]
    elif name in _READ_WHAT_THEY_PICK:
        read[0] = outputs
    elif name == "index_put_" and args[3:] == (True,):  # it adds to the rows that it picks
        read[0] = outputs = [args[2]]
    elif name in _BAGS:
        return (args[1].numel() + len(outputs[0])) * _bytes(args[0][:1])
    elif name == "_fused_adamw_":  # it declares a write to the gradients, which only a gradient scaler asks for
        outputs = [args[0], *args[2:5]]
    return _bytes(read, outputs)


def _layouts(value: Any) -> list[tuple]:
    return [(tensor.shape, tensor.stride(), tensor.dtype) for tensor in tensors_in(value)]


def _without_memory(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


class _Watch(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.ledger = Ledger()
        self._has_synced = False  # in the current operator; one that syncs several times counts once

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Let torch.compile work, and see what its code calls."""
        return True

    def __torch_dispatch__(self, operator: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        name = operator._opname
        part = self.ledger.current_part()
        self._has_synced = False
        if operator.namespace == "tiercel":
            return self._enter(operator, args, kwargs)
        result = operator(*args, **kwargs)
        self._has_synced = False
        if operator.namespace == "c10d":
            self._note_collective(operator, args, part)
        elif not (operator.is_view or name in _LAUNCH_NOTHING or torch.Tag.inplace_view in operator.tags):
            outputs = list(_written(operator, args, kwargs)) or tensors_in(result)
            if any(tensor.is_cuda and tensor.numel() for tensor in outputs):
                if name == "baddbmm" and args[0] is not outputs[0]:  # ATen first copies the addend to the output
                    self.ledger.entries.append(Entry("other", "copy_", part, _bytes(args[0], outputs)))
                kind = "matmul" if name in _MATMULS else "other"
                label = str(operator).removeprefix("aten.").removesuffix(".default")
                self.ledger.entries.append(Entry(kind, label, part, _traffic(name, args, kwargs, outputs)))
        return result

    def note_sync(self) -> None:
        if not self._has_synced:
            self.ledger.add_sync()
        self._has_synced = True

    def note_triton(self, kernel: Any, build: Any, args: tuple, options: dict) -> None:
        name = f"{kernel.fn.__module__.rpartition('.')[2]}.{kernel.fn.__name__}"
        own = {key: value for key, value in options.items() if key in kernel.arg_names}
        for key, value in inspect.signature(kernel.fn).bind(*args, **own).arguments.items():
            if isinstance(value, Tensor) and not value.is_contiguous():  # the kernels take no strides
                raise WrongOnGpu(f"Triton's {name} was given a tensor that is not contiguous as {key}")
        self.ledger.entries.append(Entry("triton", name, self.ledger.current_part(), _bytes(args)))
        self.ledger.builds.add((name, build.hash))

    def note_inductor(self, kernel: CachingAutotuner, args: tuple) -> None:
        """Record a generated kernel. One that works in place reads and writes that tensor."""
        in_place = [arg for name, arg in zip(kernel.fn.arg_names, args, strict=False) if name.startswith("in_out_ptr")]
        name = kernel.fn.__name__.rstrip("_0123456789")
        self.ledger.entries.append(Entry("compiled", name, self.ledger.current_part(), _bytes(args, in_place)))

    def _enter(self, operator: Any, args: tuple, kwargs: dict) -> Any:
        """Watch the body of one of Tiercel's operators, and compare its result with what torch.compile is told."""
        definition = OPDEFS[operator._name]
        with self:
            result = definition._init_fn(*args, **kwargs)
        args, kwargs = tree_map_only(Tensor, _without_memory, (args, kwargs))
        declared = definition._abstract_fn(*args, **kwargs) if definition._abstract_fn else None
        if _layouts(result) != _layouts(declared):
            raise WrongOnGpu(f"{operator} gives {_layouts(result)}, but declares {_layouts(declared)}")
        return result

    def _note_collective(self, operator: Any, args: tuple, part: str) -> None:
        """Record a collective. Its first argument is its output, and its second, if that holds tensors, its input."""
        group = torch.distributed.ProcessGroup.unbox(next(arg for arg in args if isinstance(arg, torch.ScriptObject)))
        self.ledger.groups.add(group.group_name)
        if group.size() > 1:
            size = max(_bytes(args[0]), _bytes(args[1]))
            self.ledger.entries.append(Entry("collective", operator._opname.strip("_"), part, size))


@contextmanager
def watching() -> Iterator[Ledger]:
    """Enter all that this process asks of the null driver's GPU in a new ledger."""
    watch, launch, launch_generated = _Watch(), triton.JITFunction.run, CachingAutotuner.run

    def run(kernel: Any, *args: Any, **options: Any) -> Any:
        build = launch(kernel, *args, **options)
        watch.note_triton(kernel, build, args, options)
        return build

    def run_generated(kernel: CachingAutotuner, *args: Any, **options: Any) -> Any:
        watch.note_inductor(kernel, args)
        return launch_generated(kernel, *args, **options)

    with (
        mock.patch.object(triton.JITFunction, "run", run),
        mock.patch.object(CachingAutotuner, "run", run_generated),
        on_sync(watch.note_sync),
        watch,
    ):
        yield watch.ledger
