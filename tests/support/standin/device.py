"""Tensors that name the device, and the dispatcher that computes them on the host."""

import math
import threading
from contextlib import nullcontext

import torch
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.standin import rules
from tests.support.standin.kernels import ON_HOST

aten = torch.ops.aten

# torch's C++ takes every stand-in tensor for a CUDA one, the only kind for which it can do without
# a driver. In a backward pass it is told "meta", or it would ask for the gradient's stream.
_CUDA, _META, _HOST = torch.device("cuda", 0), torch.device("meta"), torch.device("cpu")


class _Thread(threading.local):
    in_backward = False
    graph = None  # the one being captured


this_thread = _Thread()


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    owner = None  # the Device of the running test

    def __new__(cls, memory):
        layout = memory.shape, memory.stride(), memory.storage_offset()
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, *layout, dtype=memory.dtype, device=_CUDA, dispatch_device=True
        )
        tensor.memory = memory
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op, _types, args=(), kwargs=None):
        return cls.owner.dispatch(op, args, kwargs or {})

    device = property(lambda self: self.owner.ledger.device)
    is_cuda = property(lambda self: self.device.type == "cuda")
    is_mps = property(lambda self: self.device.type == "mps")

    def numpy(self, *, force=False):
        if not force:
            raise TypeError(f"a tensor on {self.device} has no numpy form; copy it to the host")
        return self.detach().cpu().numpy()

    def tolist(self):
        return self.detach().cpu().tolist()

    def record_stream(self, _stream):
        self.owner.require_cuda("streams")

    def __deepcopy__(self, _memo):
        return self.detach().clone().requires_grad_(self.requires_grad)

    def __repr__(self):
        return f"{self.memory!r} on {self.device}"


class Interceptor(TorchDispatchMode):
    """Sees the calls with no device tensor among their arguments: factories, and copies in."""

    def __torch_dispatch__(self, op, _types, args=(), kwargs=None):
        return OnDevice.owner.dispatch(op, args, kwargs or {})


class Device:
    def __init__(self, ledger):
        self.ledger, self._type = ledger, ledger.device.type
        self._in_flight = []  # copies to the host that nobody has waited for

    def dispatch(self, op, args, kwargs):
        if op is torch.ops.prim.device.default:
            return _META if this_thread.in_backward else _CUDA
        arguments, target = list(leaves((args, tuple(kwargs.values())))), kwargs.get("device")
        arrives = target is not None and self._is_ours(target)
        if not arrives and not any(isinstance(a, OnDevice) for a in arguments):
            return self._on_host(op, args, kwargs)
        operator = rules.describe(op)
        if operator.composite:  # Inference mode skips the layer that would have taken it apart.
            with Interceptor():
                return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        written = [args[n] if n < len(args) else kwargs.get(name) for n, name in operator.written]
        self._check(op, operator, args, arguments, written)
        if operator.launches:
            self.ledger.add(self.ledger.launches, operator.name)
        if operator.waits:
            self.wait()
        result = self._compute(op, args, kwargs, written)
        if operator.name == "copy_":
            self._copied(args[1], args[0], any(args[2:]) or kwargs.get("non_blocking"))
        if written:
            if torch.Tag.inplace_view in op.tags and operator.launches:
                _take_layout_of_memory(args[0])
            same = {id(_memory(a)): a for a in leaves(written)}
            return each(lambda r: same[id(r)] if id(r) in same else self._wrap(op, r), result)
        if arrives or target is None:
            with torch.inference_mode(args[0].is_inference()) if op.is_view else nullcontext():
                result = each(lambda r: self._wrap(op, r), result)
        if operator.name == "_to_copy":
            self._copied(args[0], result, kwargs.get("non_blocking"))
        return result

    def wait(self, *, counted=True):
        """The host stops until the device has caught up."""
        if this_thread.graph:
            raise RuntimeError("the host cannot wait for the device while a graph is captured")
        if counted:
            self.ledger.add(self.ledger.waits)
        while self._in_flight:
            destination, values = self._in_flight.pop()
            destination.data.copy_(values)

    def require_cuda(self, feature):
        if self._type != "cuda":
            raise RuntimeError(f"{self._type} has no {feature}")

    def _is_ours(self, device):
        if device.type == "cuda" and device.index:
            raise RuntimeError(f"there is no {device}")
        return device.type in ("cuda", self._type) or (this_thread.in_backward and device == _META)

    def _on_host(self, op, args, kwargs):
        if op is aten.is_pinned.default:
            return _is_pinned(args[0])
        if op in (aten.pin_memory.default, aten._pin_memory.default):
            result = args[0].clone()
        elif kwargs.get("pin_memory"):
            result = op(*args, **kwargs | {"pin_memory": False})
        else:
            return op(*args, **kwargs)
        self.require_cuda("pinned memory")
        result.untyped_storage().stands_pinned = True
        return result

    def _check(self, op, operator, args, arguments, written):
        rules.require_kernel(op, self._type)
        if any(isinstance(a, torch.Generator) for a in arguments):
            raise RuntimeError(f"{op}: a CPU generator cannot draw on {self._type}")
        if operator.mixes_devices:
            return
        if operator.indexes and isinstance(args[0], OnDevice):
            indices = [index for index in args[1] if index is not None]
            if any(_is_host(index) or index.dtype == torch.bool for index in indices):
                self.wait()  # to copy the indices over, or to count a mask's elements
            arguments = [args[0], *args[2:]]
        # A CPU scalar may be read, but not written.
        if any(_is_host(a) and a.ndim for a in arguments) or any(map(_is_host, leaves(written))):
            raise RuntimeError(f"{op}: its tensors are on two devices, {self._type} and cpu")

    def _compute(self, op, args, kwargs, written):
        kernel, args = ON_HOST.get(op, op), each(_memory, args)
        kwargs = {name: each(_memory, value) for name, value in kwargs.items()}
        if "pin_memory" in kwargs:
            kwargs["pin_memory"] = False
        if this_thread.graph and rules.describe(op).launches:
            changed = list(leaves(each(_memory, written)))
            return this_thread.graph.record(lambda: kernel(*args, **kwargs), changed)
        with torch.inference_mode(args[0].is_inference()) if op.is_view else nullcontext():
            return kernel(*args, **kwargs)

    def _wrap(self, op, result):
        if not isinstance(result, torch.Tensor):
            return result
        rules.require_dtype(op, result.dtype, self._type)
        if self.ledger.counting:
            self.ledger.dtypes[op._opname].add(result.dtype)
        return OnDevice(result)

    def _copied(self, source, destination, non_blocking):
        if _is_host(source) == _is_host(destination):
            return
        if not non_blocking:
            self.wait()
        elif _is_host(destination):  # Until someone waits, it holds rubbish.
            self._in_flight.append((destination, destination.clone()))
            destination.fill_(math.nan if destination.is_floating_point() else 113)
        elif this_thread.graph and not _is_pinned(source):
            raise RuntimeError("unpinned memory cannot be copied while a graph is captured")


def leaves(value):
    if isinstance(value, list | tuple):
        for item in value:
            yield from leaves(item)
    else:
        yield value


def each(function, value):
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(each(function, v) for v in value)
    return function(value)


def _memory(value):
    if isinstance(value, OnDevice):
        return value.memory
    return _HOST if isinstance(value, torch.device) else value


def _is_host(value):
    return isinstance(value, torch.Tensor) and not isinstance(value, OnDevice)


def _is_pinned(tensor):
    return hasattr(tensor.untyped_storage(), "stands_pinned")


def _take_layout_of_memory(tensor):
    """After `squeeze_` and its like, which changed the shape of the memory alone."""
    memory = tensor.memory
    with no_dispatch(), torch._C._PreserveDispatchKeyGuard():
        torch._C._set_meta_in_tls_dispatch_include(True)
        aten.as_strided_(tensor, memory.shape, memory.stride(), memory.storage_offset())
