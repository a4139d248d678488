"""Every private name of PyTorch's that ropewalk calls. tests/kernels/test_private_names.py pins them.

The one that it overrides, `nn.Module._apply`, is pinned by the casts in tests/rotary/test_modules.py.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling

# The stand-ins with which the compiler traces a backward pass.
TRACING_TENSORS = (FakeTensor, FunctionalTensor)

# Twice as quick as their public forms, torch.empty_strided and torch.autograd.graph.increment_version.
empty_strided_cpu = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
increment_version = torch._C._increment_version

_TensorGuards: Any = torch._C._dynamo.guards.TensorGuards


def matcher(example: torch.Tensor) -> Callable[[torch.Tensor], bool]:
    """Tests for the example's type, dispatch keys, device, dtype, shape, strides and requires_grad, in one C call.

    Give it no nested or sparse tensor: one without strides aborts the process.
    """
    return _TensorGuards(example, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply`, without the microseconds that it first spends on torch.func's wrappers."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def version(x: torch.Tensor) -> int:
    """Rises with each write in place. An inference tensor has none."""
    return x._version


# The fused attention kernels, whose public form does not return the log-sum-exp.
cpu_attention = torch._scaled_dot_product_flash_attention_for_cpu  # quicker to call than its torch.ops form
cpu_attention_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
cuda_flash_attention = torch.ops.aten._scaled_dot_product_flash_attention
cuda_attention = torch.ops.aten._scaled_dot_product_efficient_attention
cuda_attention_backward = torch.ops.aten._scaled_dot_product_efficient_attention_backward

dispatch_keys = torch._C._dispatch_keys
dispatch_modes = torch._C._len_torch_dispatch_stack
_functorch_active = torch._C._are_functorch_transforms_active
_jit_tracing = torch._C._is_tracing


def is_exporting() -> bool:
    return torch.compiler.is_exporting()


# Called, not traced: torch 2.10's compiler takes it to be true under torch.compile too. The mark is all that
# torch.compiler.assume_constant_result sets, after a second spent importing the compiler.
is_exporting._dynamo_marked_constant = True  # type: ignore[attr-defined]


def transform_active() -> bool:
    """Whether vmap, torch.func, forward-mode autograd or torch.jit.trace is at work."""
    return _functorch_active() or forward_ad._current_level >= 0 or (not is_compiling() and _jit_tracing())


def watched() -> bool:
    """Whether a compiler, a dispatch mode or a transform needs to see each op. Spelt out, as every call asks."""
    return (
        is_compiling()
        or dispatch_modes() > 0
        or _functorch_active()
        or forward_ad._current_level >= 0
        or _jit_tracing()
    )


def _ordinary_keys(*backends: str) -> frozenset[int]:
    key, key_set = torch._C.DispatchKey, torch._C.DispatchKeySet
    found = set()
    for backend in backends:
        inference = key_set(getattr(key, backend)).add(getattr(key, f"Autocast{backend}"))
        tracked = inference.add(key.ADInplaceOrView).add(getattr(key, f"Autograd{backend}"))
        found |= {inference.raw_repr(), tracked.raw_repr()}
    return frozenset(found)


# Dense tensors whose memory holds their values: not sparse, nested, batched, lazily negated or wrapped.
ORDINARY_KEYS = _ordinary_keys("CPU", "CUDA")
