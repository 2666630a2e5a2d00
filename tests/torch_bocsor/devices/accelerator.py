"""An emulated accelerator, to test device handling without a GPU.

Its tensors compute on the CPU, but raise when mixed with CPU tensors, as CUDA's do. It counts the
operations that would synchronize a GPU with the host.
"""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

aten = torch.ops.aten
SYNCHRONIZING_OPS = {
    aten._local_scalar_dense,
    aten.nonzero,
    aten.equal,
    aten._unique2,
    aten.is_nonzero,
}


def register_device():
    """Register the device. This cannot be undone within the process."""
    torch.utils.backend_registration._setup_privateuseone_for_python_backend()
    return torch.device("privateuseone", 0)


class DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        self = torch.Tensor._make_wrapper_subclass(
            cls, values.shape, values.stride(), values.storage_offset(),
            dtype=values.dtype, device=torch.device("privateuseone", 0),
        )  # fmt: skip
        self.values_ = values
        return self

    def data_ptr(self):
        return self.values_.data_ptr()

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        if any(t is not DeviceTensor for t in types):
            return NotImplemented
        return AcceleratorMode.current.run_op(op, args, kwargs or {})


class ConstructorMode(TorchFunctionMode):
    """`tensor` and `as_tensor` write below the dispatcher, so run them on the CPU, then move."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func in (torch.tensor, torch.as_tensor) and not isinstance(args[0], torch.Tensor):
            return func(*args, **kwargs | {"device": "cpu"}).to(kwargs.get("device") or "cpu")
        return func(*args, **kwargs)


class AcceleratorMode(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.n_syncs = 0
        self.has_float64 = True
        AcceleratorMode.current = self

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(t not in (DeviceTensor, torch.Tensor) for t in types):
            with self:  # a proxy tensor dispatches first, and may compute on this device
                proxy_type = next(t for t in types if t not in (DeviceTensor, torch.Tensor))
                return proxy_type.__torch_dispatch__(op, types, args, kwargs)
        return self.run_op(op, args, kwargs or {})

    def run_op(self, op, args, kwargs):
        name = op.overloadpacket
        tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
        device_tensors = {id(t.values_): t for t in tensors if isinstance(t, DeviceTensor)}
        cpu_tensors = [t for t in tensors if not isinstance(t, DeviceTensor) and t.ndim]
        if device_tensors and cpu_tensors and name is not aten.copy_:
            raise RuntimeError(f"{op} got tensors on two devices")
        target = kwargs.get("device")
        is_on_device = target.type == "privateuseone" if target else bool(device_tensors)
        has_bool_index = name in (aten.index, aten.index_put_) and any(
            index is not None and index.dtype == torch.bool for index in args[1]
        )
        is_transfer = name is aten._to_copy and is_on_device != bool(device_tensors)
        self.n_syncs += is_transfer or bool(
            device_tensors and (name in SYNCHRONIZING_OPS or has_bool_index)
        )
        if target:
            kwargs = {**kwargs, "device": torch.device("cpu")}
        args, kwargs = tree_map(lambda t: getattr(t, "values_", t), (args, kwargs))
        result = op(*args, **kwargs)

        def wrap_result(value):
            if not isinstance(value, torch.Tensor) or not is_on_device:
                return value
            if value.dtype == torch.float64 and not self.has_float64:
                raise TypeError(f"{op} made a float64 tensor on a device that has none")
            return device_tensors[id(value)] if id(value) in device_tensors else DeviceTensor(value)

        return tree_map(wrap_result, result)
