"""Persuading torch that the device is there. All of it is private to torch, and to tests."""

import functools
import sys
import threading
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
from torch.nn import functional

from tests.support.standin import runtime
from tests.support.standin.device import Device, Interceptor, OnDevice, this_thread
from tests.support.standin.ledger import Ledger

MEMORY = 80 << 30


@contextmanager
def standing_in(device_type="cuda"):
    """Inside, the machine has one such device. Yields its Ledger."""
    _alter_torch_for_good()
    ledger = Ledger(torch.device(device_type, 0))
    OnDevice.owner = Device(ledger)
    with ExitStack() as stack:
        for holder, replacements in _replacements(ledger.device):
            stack.enter_context(mock.patch.multiple(holder, **replacements))
        with _intercepting():
            yield ledger


class _IdleBackend(torch.utils.backend_registration._DummyBackendModule):
    def is_available(self):
        return False

    is_initialized = is_available

    def device_count(self):
        return 0


class _IdleHooks(torch.utils.backend_registration._DummyPrivateUse1Hook):
    def is_available(self):
        return False


@functools.cache
def _alter_torch_for_good():
    """What is left is a torch with one more accelerator that is not available."""
    import torch._dynamo  # Optimisers import it late, and it must find the real torch.cuda.

    torch._C._ensureCUDADeviceGuardSet()
    # Autograd handles the streams of one accelerator; an idle one keeps it away from CUDA's.
    torch.utils.backend_registration._setup_privateuseone_for_python_backend(
        "idle", _IdleBackend(), _IdleHooks()
    )
    # So that an optimiser and gradient clipping take one launch for all parameters, as on a card.
    for module in ("torch.optim.optimizer", "torch.utils._foreach_utils"):
        sys.modules[module]._foreach_supported_types.append(OnDevice)


@contextmanager
def _intercepting():
    """These three switches belong to a thread."""
    with ExitStack() as stack:
        stack.callback(torch._C._set_only_lift_cpu_tensors, torch._C._only_lift_cpu_tensors())
        torch._C._set_only_lift_cpu_tensors(True)  # torch.tensor(device=) becomes a copy we see
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.enter_context(Interceptor())
        yield


def _replacements(device):
    cuda = device.type == "cuda"
    card = SimpleNamespace(name="stand-in", total_memory=MEMORY, major=9, minor=0)
    # Random numbers come from the CPU's generator, so the device has no state of its own.
    generator = _answers(get_rng_state=None, set_rng_state=None, manual_seed=None)
    yield torch.cuda, {
        **generator,
        **_answers(is_available=cuda, device_count=int(cuda), current_device=0, set_device=None),
        **_answers(_lazy_init=None, init=None, manual_seed_all=None, is_bf16_supported=True),
        **_answers(get_device_properties=card, mem_get_info=(MEMORY, MEMORY), empty_cache=None),
        **_answers(get_arch_list=["sm_90"], get_device_name=card.name),
        **_answers(max_memory_allocated=0, reset_peak_memory_stats=None, graph_pool_handle=None),
        **dict.fromkeys(("Stream", "Event", "stream", "current_stream", "device"), runtime.Stream),
        "synchronize": runtime.synchronize,
        "CUDAGraph": runtime.Graph,
        "graph": runtime.capturing,
        "is_current_stream_capturing": lambda: this_thread.graph is not None,
    }  # fmt: skip
    yield torch.mps, generator | {"synchronize": runtime.synchronize}
    yield torch.backends.mps, _answers(is_available=not cuda)
    yield torch.accelerator, _answers(current_accelerator=torch.device(device.type))
    yield torch.optim.Optimizer, _answers(_accelerator_graph_capture_health_check=None)
    # A parameter cannot change its class in place, so `Module.to` has to make new ones.
    yield torch.__future__, {"_overwrite_module_params_on_conversion": True}
    yield torch.autograd, {"_engine_run_backward": _flagged(torch.autograd._engine_run_backward)}
    yield threading.Thread, {"run": _intercepting()(threading.Thread.run)}
    attention = functools.partial(_attention, functional.scaled_dot_product_attention)
    yield functional, {"scaled_dot_product_attention": attention}


def _answers(**values):
    return {name: lambda *_, _value=value, **__: _value for name, value in values.items()}


def _flagged(run_backward):
    def flagged(*args, **kwargs):
        with mock.patch.object(this_thread, "in_backward", True):
            return run_backward(*args, **kwargs)

    return flagged


def _attention(
    on_host, query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, **more
):
    """torch would ask the driver which kernel to take. Here it is the memory-efficient one."""
    if not any(isinstance(part, OnDevice) for part in (query, key, value, attn_mask)):
        return on_host(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, **more)
    ledger, bias = OnDevice.owner.ledger, attn_mask
    if torch.is_autocast_enabled("cuda"):
        dtype = torch.get_autocast_dtype("cuda")
        query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
        bias = bias if bias is None or bias.dtype == torch.bool else bias.to(dtype)
    if bias is not None and bias.dtype == torch.bool:
        ledger.add(ledger.launches, "attention mask to bias")
        with ledger.paused():
            bias = torch.zeros_like(bias, dtype=query.dtype).masked_fill(~bias, -torch.inf)
    if len({part.dtype for part in (query, key, value, bias) if part is not None}) > 1:
        raise RuntimeError("attention: query, key, value and bias must be of one type")
    if is_causal and bias is not None:
        raise RuntimeError("attention: a mask cannot be given with is_causal")
    return torch.ops.aten._scaled_dot_product_efficient_attention(
        query, key, value, bias, False, dropout_p, is_causal, scale=scale or query.shape[-1] ** -0.5
    )[0]
