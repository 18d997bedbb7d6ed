"""Tensors that stay in host memory but behave as if on a GPU, because their storage has a `memory` of that GPU."""

import contextlib
import threading

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from tests.emulation.streams import Memory

aten = torch.ops.aten
CPU = torch.device("cpu")
_Real = torch._C.TensorBase
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_WAITING = {
    *(aten._local_scalar_dense, aten.equal, aten.allclose, aten.nonzero, aten.masked_select, aten.bincount),
    *(aten._unique2, aten.unique_dim, aten.unique_consecutive, aten._linalg_check_errors, aten._linalg_eigh),
}
_PRODUCTS = {aten.mm, aten.bmm, aten.addmm, aten.addmm_, aten.baddbmm, aten.baddbmm_}
_TAKING_NO_SCALARS = {aten.cat, aten.stack, aten.equal}
_TAKING_ANY_DEVICE = {aten.set_, aten._has_compatible_shallow_copy_type}


class _State(threading.local):
    on_host = False
    inherited = None
    """The device for tensors that torch makes for itself, in the middle of a call on that device's tensors."""


_state = _State()


@contextlib.contextmanager
def _setting(name, value):
    before = getattr(_state, name)
    setattr(_state, name, value)
    try:
        yield
    finally:
        setattr(_state, name, before)


@contextlib.contextmanager
def on_host():
    """Tensors are what they really are, so that a stand-in for a kernel can read them."""
    with _setting("on_host", True), _disable_current_modes(), torch._C.DisableTorchFunction():
        yield


def tensors_in(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def _storage(tensor):
    with torch._C.DisableTorchFunction():
        return _Real.untyped_storage(tensor) if torch._C._has_storage(tensor) else None


def memory_of(tensor):
    return None if _state.on_host else getattr(_storage(tensor), "memory", None)


def device_of(tensor):
    if memory := memory_of(tensor):
        return memory.stream.device
    with torch._C.DisableTorchFunction():
        return _Real.device.__get__(tensor)


def use(gpu, tensor, writes):
    """The current stream reads or writes `tensor`."""
    with torch._C.DisableTorchFunction():
        if (memory := memory_of(tensor)) and tensor.numel():
            start = tensor.storage_offset() * tensor.itemsize
            last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
            memory.use(gpu.current_stream(memory.stream.device), start, start + (last + 1) * tensor.itemsize, writes)


def _place(gpu, tensor, device):
    storage = _storage(tensor)
    if storage is not None and not hasattr(storage, "memory"):
        gpu.refuse_in_capture("allocating")
        storage.memory = Memory(gpu.current_stream(gpu.numbered(device)), storage.nbytes())
        use(gpu, tensor, writes=True)
    return tensor


def _is_gpu(device):
    return isinstance(device, int) or str(device).startswith("cuda")


class _Operators(TorchDispatchMode):
    """Refuses mixed devices, counts waits, notes what each stream uses, and puts results beside their operands."""

    supports_higher_order_operators = True

    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, func, _types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func.namespace == "aebgpu":  # written in Python, so look inside
            with self:
                return func.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **kwargs)
        operands = tensors_in((args, kwargs))
        devices = [memory.stream.device for memory in map(memory_of, operands) if memory]
        if _is_gpu(kwargs.get("device")):
            device = kwargs["device"]
            kwargs = kwargs | {"device": CPU}
        elif func is aten.scalar_tensor.default:  # a backward pass may span devices, and any of them reads a CPU scalar
            device = None
        else:
            device = devices[0] if devices else None if operands else _state.inherited
        if device is None or str(kwargs.get("device")) == "meta":
            return func(*args, **kwargs)
        if devices and not func.is_view:
            self._check_devices(func, args, kwargs, operands, device)
            self._note_uses(func, args, kwargs)
            self._gpu.operators += 1
        result = func(*_as_multiplied(func, args), **kwargs)
        copies_across = func is aten.copy_.default and len(devices) == 1 and not any(args[2:])
        if copies_across or func.overloadpacket in _WAITING:
            self._gpu.wait_for(self._gpu.current_stream(device))
        for tensor in tensors_in(result):
            if not any(tensor is operand for operand in operands):
                _place(self._gpu, tensor, device)
        return result

    def _check_devices(self, func, args, kwargs, operands, device):
        packet = func.overloadpacket
        if packet is aten.copy_ or packet in _TAKING_ANY_DEVICE or "device" in kwargs:
            return
        strangers = [tensor for tensor in operands if device_of(tensor) != device]
        if packet in _INDEXING and memory_of(args[0]):
            indices = tensors_in(args[1])
            if any(index.dtype == torch.bool or not memory_of(index) for index in indices):
                self._gpu.wait_for(self._gpu.current_stream(device))
            strangers = [tensor for tensor in strangers if not any(tensor is index for index in indices)]
        if packet not in _TAKING_NO_SCALARS:  # a GPU operator can read a CPU scalar, but not write one
            written = _written(func, args, kwargs)
            strangers = [t for t in strangers if t.ndim or memory_of(t) or any(t is each for each in written)]
        if strangers:
            found = f"{device} and {device_of(strangers[0])}"
            raise RuntimeError(f"Expected all tensors to be on the same device, but found {found} in {func}")

    def _note_uses(self, func, args, kwargs):
        if "new_" in func.__name__ or "_like" in func.__name__:  # they read only a tensor's description
            return
        self._gpu.refuse_in_capture("an operator of torch's, which a pretend graph cannot replay,")
        for tensor in tensors_in((args, kwargs)):
            use(self._gpu, tensor, writes=False)
        for tensor in _written(func, args, kwargs):
            use(self._gpu, tensor, writes=True)


def _as_multiplied(func, args):
    """Where torch allows tf32, a product's two factors keep ten bits of their mantissas."""
    if func.overloadpacket not in _PRODUCTS or torch.backends.cuda.matmul.fp32_precision != "tf32":
        return args
    if args[-1].dtype != torch.float32:
        return args
    return *args[:-2], *(((factor.view(torch.int32) + 0x1000) & -0x2000).view(torch.float32) for factor in args[-2:])


def _written(func, args, kwargs):
    parameters = func._schema.arguments
    values = dict(zip((each.name for each in parameters), args, strict=False)) | kwargs
    return tensors_in([values.get(each.name) for each in parameters if each.alias_info and each.alias_info.is_write])


class _Calls(TorchFunctionMode):
    """Sees what happens above the operators: tensors made from Python's values, and the insides of composite calls."""

    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    def __torch_function__(self, func, _types, args=(), kwargs=None):
        kwargs = kwargs or {}
        device = kwargs.get("device")
        if func is Tensor.new_tensor and device is None:
            device = device_of(args[0])
        if func in (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor) and device is not None:
            return func(*args, **kwargs | {"device": CPU}).to(device)
        if _is_gpu(device) and (generator := kwargs.get("generator")):
            raise RuntimeError(f"Expected a 'cuda' device type for generator but found {generator.device.type!r}")
        memories = [] if device is not None else list(filter(None, map(memory_of, tensors_in(args))))
        with _setting("inherited", memories[0].stream.device if memories else _state.inherited):
            result = func(*args, **kwargs)
        return result.to(CPU) if str(device) == "cpu" and isinstance(result, Tensor) and memory_of(result) else result


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gpu, tensor, device, non_blocking):
        ctx.back = gpu, device_of(tensor)
        gpu.refuse_in_capture("a copy")
        use(gpu, tensor, writes=False)
        with on_host():
            copy = tensor.clone()
        source = device_of(tensor)
        if not non_blocking and CPU in (source, device):
            gpu.wait_for(gpu.current_stream(source if device == CPU else device))
        if device != CPU:
            _place(gpu, copy, device)
            if not non_blocking and source == CPU:
                gpu.current_stream(device).finish()
        return copy

    @staticmethod
    def backward(ctx, gradient):
        gpu, device = ctx.back
        return None, _Move.apply(gpu, gradient, device, False), None, None


@contextlib.contextmanager
def modes(gpu):
    """Torch keeps its modes for each thread."""
    with _Calls(gpu), _Operators(gpu):
        yield


def tensor_attributes(gpu):
    """What replaces the attributes of `torch.Tensor` that answer without an operator."""

    def to(tensor, *args, copy=False, **kwargs):
        if args and isinstance(args[0], Tensor):
            args = (args[0].device, args[0].dtype, *args[1:])
        with torch._C.DisableTorchFunction():
            device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
        if device is not None and device.type == "meta":
            return _Real.to(tensor, device, dtype)
        device = tensor.device if device is None else gpu.numbered(device) if device.type == "cuda" else CPU
        moving = device != tensor.device
        layout = layout or torch.preserve_format
        converted = _Real.to(tensor, dtype=dtype or tensor.dtype, copy=copy and not moving, memory_format=layout)
        return _Move.apply(gpu, converted, device, non_blocking) if moving else converted

    def numpy(tensor, *, force=False):
        if tensor.is_cuda and not force:
            raise TypeError(f"can't convert {tensor.device} device type tensor to numpy. Use Tensor.cpu() first.")
        tensor = tensor.cpu()
        with on_host():
            return _Real.numpy(tensor, force=force)

    def tolist(tensor):
        tensor = tensor.cpu()
        with on_host():
            return _Real.tolist(tensor)

    def deepcopy(tensor, memo):
        with on_host():
            copy = real_deepcopy(tensor, memo)
        return _place(gpu, copy, tensor.device) if tensor.is_cuda else copy

    real_deepcopy = Tensor.__deepcopy__
    return {
        "device": property(device_of),
        "is_cuda": property(lambda tensor: tensor.device.type == "cuda"),
        "is_cpu": property(lambda tensor: tensor.device.type == "cpu"),
        "get_device": lambda tensor: tensor.device.index if tensor.is_cuda else -1,
        "to": to,
        "cpu": lambda tensor: to(tensor, CPU),
        "cuda": lambda tensor, device=None, non_blocking=False: to(tensor, gpu.numbered(device), None, non_blocking),
        "numpy": numpy,
        "tolist": tolist,
        "pin_memory": lambda tensor: tensor.clone(),
        "record_stream": lambda tensor, stream: memory_of(tensor).recorded.add(stream),
        "__deepcopy__": deepcopy,
    }
