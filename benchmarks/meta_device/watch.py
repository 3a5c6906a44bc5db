"""Sees every operator, refuses what CUDA would refuse, and enters the rest in a ledger."""

import inspect
from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._C._distributed_c10d import FakeWork
from torch._library.custom_ops import OPDEFS
from torch.utils._python_dispatch import TorchDispatchMode
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime.jit import create_function_from_signature

from benchmarks.meta_device.ledger import Entry, Ledger, calling_function
from benchmarks.meta_device.values import InventedValues, tensors_in

_ADDING_PRODUCTS = {"addmm", "addmm_", "baddbmm", "baddbmm_"}
_PRODUCTS = {*_ADDING_PRODUCTS, "mm", "bmm", "mv", "dot", "_scaled_mm", "_grouped_mm"}
_COPIES = {"copy_", "_to_copy"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_LAUNCH_NOTHING = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view"}
_TAKE_HOST_SCALARS = {"fill_", "masked_fill", "masked_fill_", "_foreach_mul_"}  # as all element-wise operators do
_IGNORE_THEIR_FIRST = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}
_OVERWRITE_THEIR_FIRST = {"copy_", "fill_", "zero_"}
_READ_WHAT_THEY_PICK = {"embedding", "index", "index_select", "gather"}
_BAGS = {"_embedding_bag", "_embedding_bag_forward_only"}
_LARGEST_GRID = (2**31 - 1, 65535, 65535)


class WouldFailOnGpu(RuntimeError):
    def __init__(self, what: str) -> None:
        super().__init__(f"{what}, in {calling_function()}")


def _bytes(*values: Any) -> int:
    """A broadcast dimension counts once."""
    total = 0
    for tensor in tensors_in(values):
        size = tensor.element_size() * tensor.is_meta * bool(tensor.numel())
        for length, stride in zip(tensor.shape, tensor.stride(), strict=True):
            size *= length if stride else 1
        total += size
    return total


def _written(operator: Any, args: tuple, kwargs: dict) -> Iterator[Tensor]:
    for index, argument in enumerate(operator._schema.arguments):
        if argument.alias_info and argument.alias_info.is_write:
            yield from tensors_in(args[index] if index < len(args) else kwargs.get(argument.name))


def _traffic(name: str, args: tuple, kwargs: dict, outputs: list[Tensor]) -> int:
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


def _is_a_masked_fill(name: str, args: tuple) -> bool:
    """`x[mask] = number`, for which CUDA need not know where the mask is set."""
    is_by_mask = [index.dtype for index in tensors_in(args[1]) if index.is_meta] == [torch.bool]
    return name != "index" and is_by_mask and args[2].numel() == 1 and not args[2].is_meta


def _depends_on_values(operator: Any, name: str, args: tuple, kwargs: dict) -> bool:
    """Whether the host needs the device's values to know the result, or its shape."""
    if name in _INDEXING:
        has_mask = any(index.dtype == torch.bool and index.is_meta for index in tensors_in(args[1]))
        return has_mask and not _is_a_masked_fill(name, args)
    tags = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)
    return any(tag in operator.tags for tag in tags) and kwargs.get("output_size") is None


def _layout(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.is_meta
    return tuple(map(_layout, value)) if isinstance(value, list | tuple) else (type(value), value)


@cache
def _binder(kernel: Any) -> Any:
    """It gives the arguments, and then Triton's own key for its cache of builds."""
    return create_function_from_signature(kernel.signature, kernel.params, make_backend(GPUTarget("cuda", 90, 32)))


class Watch(TorchDispatchMode):
    # Most of torch's `meta` operators are written in Python, and a model calls each with few shapes.
    _known_outputs: dict[Any, Any] = {}  # noqa: RUF012

    def __init__(self) -> None:
        super().__init__()
        self.ledger, self._values = Ledger(), InventedValues()

    def __torch_dispatch__(self, operator: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs, name, part = kwargs or {}, operator._opname, self.ledger.current_part()
        if operator.namespace == "c10d":
            return self._communicate(operator, args, part)
        if operator.is_view or name in _LAUNCH_NOTHING or torch.Tag.inplace_view in operator.tags:
            return operator(*args, **kwargs)
        inputs = tensors_in((args, *kwargs.values()))
        if not any(tensor.is_meta for tensor in inputs) and kwargs.get("device") != torch.device("meta"):
            return operator(*args, **kwargs)
        if operator.namespace == "tiercel":
            return self._enter(operator, args, kwargs)

        written = list(_written(operator, args, kwargs))
        if name in _COPIES:
            if (result := self._cross(operator, args, kwargs)) is not None:
                return result
        else:
            self._check(operator, name, args, inputs, written)
        if _depends_on_values(operator, name, args, kwargs):
            self.ledger.add_wait()
            result = args[0] if written else self._values.answer(operator, args, kwargs)
        else:
            result = self._shapes(operator, args, kwargs, written)
            self._values.follow(operator, args, kwargs, written or tensors_in(result))
        if (outputs := written or tensors_in(result)) and any(tensor.numel() for tensor in outputs):
            kind = "product" if name in _PRODUCTS else "other"
            label = str(operator).removeprefix("aten.").removesuffix(".default")
            self.ledger.entries.append(Entry(kind, label, part, _traffic(name, args, kwargs, outputs)))
        return result

    def launch(self, kernel: Any, *args: Any, grid: tuple, warmup: bool, **options: Any) -> None:
        """In the place of `triton.JITFunction.run`."""
        name = f"{kernel.fn.__module__.rpartition('.')[2]}.{kernel.fn.__name__}"
        own = {key: value for key, value in options.items() if key not in ("num_warps", "num_stages", "maxnreg")}
        for key, value in inspect.signature(kernel.fn).bind(*args, **own).arguments.items():
            if isinstance(value, Tensor) and not value.is_meta:
                raise WouldFailOnGpu(f"Triton's {name} was given a CPU tensor as {key}")
            if isinstance(value, Tensor) and not value.is_contiguous():  # the kernels take no strides
                raise WouldFailOnGpu(f"Triton's {name} was given a tensor that is not contiguous as {key}")
        if any(size > largest for size, largest in zip(grid, _LARGEST_GRID, strict=False)):
            raise WouldFailOnGpu(f"Triton's {name} was given the grid {grid}")
        self.ledger.entries.append(Entry("triton", name, self.ledger.current_part(), _bytes(args)))
        self.ledger.builds.add((name, str(_binder(kernel)(*args, **options)[1:])))

    def _check(self, operator: Any, name: str, args: tuple, inputs: list[Tensor], written: list[Tensor]) -> None:
        """`meta` operators mostly check neither their operands' devices nor a product's types."""
        on_host = [tensor for tensor in inputs if not tensor.is_meta]
        if name in _INDEXING and args[0].is_meta:  # CUDA copies indices and a number over, and waits for that
            if on_host and not _is_a_masked_fill(name, args):
                self.ledger.add_wait()
            on_host = [value for value in tensors_in(args[2:]) if not value.is_meta]
        takes_scalars = torch.Tag.pointwise in operator.tags or name in _TAKE_HOST_SCALARS or name in _INDEXING
        is_only_a_model = name in _IGNORE_THEIR_FIRST
        if not is_only_a_model and any(
            tensor.ndim or not takes_scalars or any(tensor is output for output in written) for tensor in on_host
        ):
            raise WouldFailOnGpu(f"{operator} mixes a CPU tensor with the device's")
        if name in _PRODUCTS and name != "_scaled_mm":
            first, second = args[1:3] if name in _ADDING_PRODUCTS else args[:2]
            is_widened = "dtype" in operator._overloadname
            alike = [first, second] if is_widened else [tensor for tensor in inputs if tensor.is_floating_point()]
            if len(types := {str(tensor.dtype) for tensor in alike}) > 1:
                raise WouldFailOnGpu(f"{operator} mixes {' and '.join(sorted(types))}")

    def _cross(self, operator: Any, args: tuple, kwargs: dict) -> Tensor | None:
        """Notes a copy between the host and the device, and makes it if it is to the host.

        A blocking one waits for the stream in either direction. So does any to the host, once its values are read.
        """
        if operator._opname == "copy_":
            source, target, blocks = args[1], args[0].device, not (len(args) > 2 and args[2])
        else:
            source, target, blocks = args[0], kwargs.get("device", args[0].device), not kwargs.get("non_blocking")
        if source.is_meta and target.type == "cpu":
            self.ledger.add_wait()
            return operator(*(self._values.of(arg) if arg is source else arg for arg in args), **kwargs)
        if not source.is_meta and blocks:
            self.ledger.add_wait()
        return None

    def _shapes(self, operator: Any, args: tuple, kwargs: dict, written: list[Tensor]) -> Any:
        if operator is torch.ops.aten._scaled_mm.out:  # `meta` has only the one that allocates
            (out,), others = written, {name: value for name, value in kwargs.items() if name != "out"}
            if _layout(self._shapes(torch.ops.aten._scaled_mm.default, args, others, [])) != _layout(out):
                raise WouldFailOnGpu(f"{operator} was given {_layout(out)} to write to")
            return out
        key = (operator, _layout(args), _layout(tuple(kwargs.items())))
        if key not in self._known_outputs:
            before, result = _layout(written), operator(*args, **kwargs)
            if not written and isinstance(result, Tensor):
                self._known_outputs[key] = _layout(result)
            elif written and (result is None or result is written[0]) and before == _layout(written):
                self._known_outputs[key] = None
            return result
        if written:
            return written[0] if operator._schema.returns else None
        shape, strides, dtype, _ = self._known_outputs[key]
        return torch.empty_strided(shape, strides, dtype=dtype, device="meta")

    def _enter(self, operator: Any, args: tuple, kwargs: dict) -> Any:
        """Runs the body of one of Tiercel's operators, where `meta` would take the shapes declared to torch.compile."""
        with self:
            result = OPDEFS[operator._name]._init_fn(*args, **kwargs)
        if _layout(result) != _layout(declared := operator(*args, **kwargs)):
            raise WouldFailOnGpu(f"{operator} gives {_layout(result)}, but declares {_layout(declared)}")
        return result

    def _communicate(self, operator: Any, args: tuple, part: str) -> Any:
        """A collective's first argument is its output, and its second, if that holds tensors, its input."""
        name, outputs = operator._opname.strip("_"), tensors_in(args[0])
        inputs = tensors_in(args[1])
        if name == "barrier":
            self.ledger.add_wait()
        elif not all(tensor.is_meta for tensor in (*outputs, *inputs)):
            raise WouldFailOnGpu(f"the collective {name} was given a CPU tensor, which NCCL does not take")
        elif not all(map(torch._prims_common.is_non_overlapping_and_dense_or_false, (*outputs, *inputs))):
            raise WouldFailOnGpu(f"the collective {name} was given a tensor with gaps, which NCCL does not take")
        group = next(arg for arg in args if isinstance(arg, torch.ScriptObject))
        self.ledger.groups.add((group := torch.distributed.ProcessGroup.unbox(group)).group_name)
        if group.size() > 1:
            self.ledger.entries.append(Entry("collective", name, part, max(_bytes(outputs), _bytes(inputs))))
        if "allgather" in name:
            self._values.gather(outputs, inputs)
        work = FakeWork().boxed()
        return (args[0], work) if len(operator._schema.returns) == 2 else work
