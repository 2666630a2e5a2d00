"""Run the user's model in eval mode and at full precision, then restore its state."""

import inspect
import re
import threading
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

import torch
from torch import Tensor, nn

from torch_bocsor._model.interface import ForwardFunc
from torch_bocsor._model.precision import force_full_precision, force_ieee_cudnn
from torch_bocsor._utils.contexts import share_context
from torch_bocsor._utils.torch_internals import get_buffer_dict, is_compiler_loaded

_thread_state = threading.local()


class ModuleStateGuard:
    """The modules that one job has put in eval mode. `exit_stack` restores their state."""

    def __init__(self, exit_stack: ExitStack) -> None:
        self.modules: dict[int, nn.Module] = {}
        self._exit_stack = exit_stack

    def add_module(self, root: nn.Module) -> None:
        """Put `root` and its submodules in eval mode until the job ends."""
        if id(root) in self.modules:
            return
        for module in root.modules():
            if id(module) not in self.modules:
                self.modules[id(module)] = module
                context = share_context(id(module), partial(_set_eval_mode, module))
                self._exit_stack.enter_context(context)

    def enable_rnn_gradients(self) -> None:
        """Disable cuDNN until the job ends, if the model has a recurrent layer.

        cuDNN's recurrent kernels reject a backward pass in eval mode; PyTorch's own do not.
        """
        if any(map(_is_recurrent, self.modules.values())):
            self._exit_stack.enter_context(share_context("cudnn", _disable_cudnn))

    def disable_cudnn_tf32(self) -> None:
        """Disable TF32 in cuDNN until the job ends. The model must have run once."""
        if torch.cuda.is_available():
            self._exit_stack.enter_context(share_context("cudnn precision", force_ieee_cudnn))

    def find_float_tensor(self) -> Tensor | None:
        """Return a floating-point parameter or buffer, which shows the model's device and dtype."""
        tensors = (
            tensor
            for iterate_tensors in (nn.Module.parameters, nn.Module.buffers)
            for module in self.modules.values()
            for tensor in iterate_tensors(module, recurse=False)
        )
        return next((tensor for tensor in tensors if tensor.is_floating_point()), None)


@contextmanager
def evaluation_mode(
    forward_func: ForwardFunc, tensors: Iterable[Tensor] = ()
) -> Iterator[ModuleStateGuard]:
    """Run without gradients, autocast or TF32, with every module of the model in eval mode.

    Training flags, buffers and the values of `tensors` are restored on any exit.
    """
    with ExitStack() as stack:
        guard = ModuleStateGuard(stack)
        # Tensors created in inference mode could not enter a later backward pass.
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.jit.optimized_execution(False))
        stack.enter_context(force_full_precision())
        stack.enter_context(share_context("hook", _register_eval_hook))
        if is_compiler_loaded():  # otherwise no model can be compiled
            stack.enter_context(share_context("eager", _force_eager_execution))
        for tensor in tensors:
            stack.enter_context(_restore_tensor_on_exit(tensor))
        stack.callback(setattr, _thread_state, "guard", getattr(_thread_state, "guard", None))
        _thread_state.guard = guard
        for module in _find_referenced_modules(forward_func):
            guard.add_module(module)
        yield guard


def _find_referenced_modules(func: object) -> list[nn.Module]:
    """Return the modules that `func` is, is bound to or refers to by name.

    The forward pre-hook alone would miss a direct call of `model.forward(x)`.
    """
    if isinstance(func, partial):
        candidates = [*_find_referenced_modules(func.func), *func.args, *func.keywords.values()]
    else:
        candidates = [func, getattr(func, "__self__", None)]
    if inspect.isfunction(func):
        with suppress(ValueError):  # a closure variable that is not assigned yet
            scope = inspect.getclosurevars(func)
            candidates += [*scope.nonlocals.values(), *scope.globals.values()]
    return [value for value in candidates if isinstance(value, nn.Module)]


def _is_recurrent(module: nn.Module) -> bool:
    if isinstance(module, torch.jit.ScriptModule):  # TorchScript keeps operations, not classes
        graph = str(getattr(module, "inlined_graph", ""))
        return re.search(r"aten::(lstm|gru|rnn_tanh|rnn_relu)\(", graph) is not None
    return isinstance(module, nn.RNNBase)


@contextmanager
def _set_eval_mode(module: nn.Module) -> Iterator[None]:
    """Put one module, without its children, in eval mode, and restore its buffers on exit."""
    with ExitStack() as stack:
        buffers = get_buffer_dict(module)
        for name, buffer in buffers.items():
            if buffer is not None and not nn.parameter.is_lazy(buffer):
                # A forward pass may write to the buffer in place, or rebind its name.
                stack.enter_context(_restore_tensor_on_exit(buffer))
                stack.callback(buffers.__setitem__, name, buffer)
        # The flag is set directly, because an overridden train() may have irreversible effects.
        if getattr(module, "training", False):  # frozen TorchScript has no flag
            stack.callback(setattr, module, "training", True)
            module.training = False
        if isinstance(module, nn.DataParallel):
            # With no device ids it calls its module directly. Scattering, which it does even for
            # one GPU, would hide the model's operations from the affine-prefix tracer.
            stack.callback(setattr, module, "device_ids", module.device_ids)
            module.device_ids = []
        yield


@contextmanager
def _restore_tensor_on_exit(tensor: Tensor) -> Iterator[None]:
    saved = tensor.detach().clone() if tensor.layout == torch.strided else None
    try:
        yield
    finally:
        if saved is not None and not torch.equal(tensor, saved):
            tensor.data.copy_(saved)


@contextmanager
def _register_eval_hook() -> Iterator[None]:
    """Put any module that `forward_func` calls in eval mode just before it runs."""

    def add_to_guard(module: nn.Module, _: object) -> None:
        # The hook is global, but a thread without a guard may be training another model.
        guard: ModuleStateGuard | None = getattr(_thread_state, "guard", None)
        if guard is not None:
            guard.add_module(module)

    with nn.modules.module.register_module_forward_pre_hook(add_to_guard):
        yield


@contextmanager
def _disable_cudnn() -> Iterator[None]:
    was_enabled = torch.backends.cudnn.enabled
    torch.backends.cudnn.enabled = False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = was_enabled


@contextmanager
def _force_eager_execution() -> Iterator[None]:
    """Run compiled models eagerly, so that they can be traced and never recompile."""
    with torch.compiler.set_stance("force_eager"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Using `torch.compile.module.` when there are global")
        yield
