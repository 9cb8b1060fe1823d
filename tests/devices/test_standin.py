"""The stand-in catches the faults that a device would, and computes what the CPU does."""

import threading

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from tests.support.devices import standing_in_or_skip


def ones(*shape, **options):
    return torch.ones(shape or 3, device="cuda", **options)


FAULTS = {
    "a tensor left on the host": (lambda: ones() + torch.ones(3), "two devices"),
    "a list with one left": (lambda: torch.cat([ones(), torch.ones(3)]), "two devices"),
    "a layer left on the host": (lambda: nn.Linear(3, 3)(ones(2, 3)), "two devices"),
    "a host total": (lambda: torch.zeros(()).add_(ones().sum()), "two devices"),
    "device indices into the host": (lambda: torch.ones(3)[ones().long()], "two devices"),
    "a host index_select": (lambda: ones().index_select(0, torch.tensor([0])), "two devices"),
    "numpy": (lambda: ones().numpy(), "no numpy form"),
    "a host generator": (lambda: ones().normal_(generator=torch.Generator()), "CPU generator"),
    "a kernel of the CPU's": (lambda: ones(2, 2).to_mkldnn(), "no kernel for cuda"),
    "a second card": (lambda: torch.ones(1, device="cuda:1"), "no cuda:1"),
    "attention in two types": (
        lambda: functional.scaled_dot_product_attention(
            ones(1, 1, 2, 8), ones(1, 1, 2, 8).half(), ones(1, 1, 2, 8)
        ),
        "one type",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_refused(fault, standin):
    plant, message = FAULTS[fault]
    with pytest.raises((RuntimeError, TypeError), match=message):
        plant()


@pytest.mark.parametrize(
    ("plant", "message"),
    [
        (lambda: torch.ones(2, device="mps").double(), "no torch.float64"),
        (lambda: torch.ones(2, dtype=torch.float64).to("mps:0"), "no torch.float64"),
        (lambda: torch.empty(2, pin_memory=True), "no pinned memory"),
        (lambda: torch.cuda.Stream(), "no streams"),
        (lambda: torch._cslt_compress(torch.ones(2, 2, device="mps")), "no kernel for mps"),
    ],
)
def test_mps_refuses_what_it_lacks(plant, message, standin_mps):
    assert (torch.ones(2, device="mps") + 1).device == torch.device("mps", 0)
    with pytest.raises((RuntimeError, TypeError), match=message):
        plant()


@pytest.mark.parametrize(
    "wait",
    [
        lambda x: x.sum().item(),
        lambda x: bool(x.any()),
        lambda x: x.tolist(),
        lambda x: x.nonzero(),
        lambda x: x[x > 0],
        lambda x: x[torch.tensor([0, 1])],
        lambda x: torch.tensor([1.0], device=x.device),
        lambda x: torch.cuda.synchronize(),
    ],
)
def test_a_wait_is_traced_to_its_line(wait, standin):
    wait(ones())
    assert standin.waits == {f"tests/devices/test_standin.py:{wait.__code__.co_firstlineno}": 1}


def test_views_and_allocations_are_no_launches(standin):
    values = torch.empty(2, 3, device="cuda").fill_(1)
    (values.T[1:].unsqueeze(0) * 2).sum()
    with standin.paused():
        values.exp()
    assert standin.launches == {"fill_": 1, "mul": 1, "sum": 1}
    assert not standin.waits


def test_a_copy_that_does_not_block_needs_a_wait(standin):
    arriving = torch.ones(3).to("cuda", non_blocking=True).to("cpu", non_blocking=True)
    assert arriving.isnan().all()
    torch.cuda.synchronize()
    assert arriving.tolist() == [1, 1, 1]


def test_autocast_follows_the_rules_of_cuda(standin):
    with torch.autocast("cuda", torch.bfloat16):
        product = ones(2, 2) @ ones(2, 2)
        assert (product.dtype, product.softmax(1).dtype) == (torch.bfloat16, torch.float32)


def test_torch_is_as_it_was_afterwards():
    with standing_in_or_skip("cuda"):
        ones(requires_grad=True).sum().backward()
    assert not torch.cuda.is_available() and not torch.accelerator.is_available()
    weight = nn.Parameter(torch.ones(1))
    with torch.random.fork_rng(devices=[]):
        weight.sum().backward()
    torch.optim.AdamW([weight], lr=0.5, weight_decay=0, fused=True).step()
    assert weight.item() == pytest.approx(0.5)
    with pytest.raises((RuntimeError, AssertionError)):
        ones()


def test_other_threads_see_the_device(standin):
    made = []
    thread = threading.Thread(target=lambda: made.append(ones().unsqueeze_(0)))
    thread.start()
    thread.join()
    assert (made[0].device, made[0].shape) == (standin.device, (1, 3))


@pytest.mark.parametrize("causal", [False, True])
def test_attention_and_its_gradients_are_the_cpus(causal, standin):
    torch.manual_seed(0)
    inputs, mask = torch.randn(3, 2, 2, 5, 8), None if causal else torch.rand(2, 1, 1, 5) < 0.7

    def attend(device):
        leaf = inputs.to(device, copy=True).requires_grad_()
        options = {"is_causal": True} if causal else {"attn_mask": mask.to(device)}
        attended = functional.scaled_dot_product_attention(*leaf, **options)
        attended.square().sum().backward()
        return attended.cpu(), leaf.grad.cpu()

    assert_close(attend("cuda"), attend("cpu"))


def test_the_fused_lstm_cell_and_its_gradients_are_the_cpus(standin):
    def recur(device):
        torch.manual_seed(0)
        cell, inputs = nn.LSTMCell(3, 4).to(device), torch.randn(2, 3).to(device)
        hidden, _ = cell(inputs, cell(inputs))
        hidden.square().sum().backward()
        return [hidden.cpu(), *(parameter.grad.cpu() for parameter in cell.parameters())]

    assert_close(recur("cuda"), recur("cpu"))
    assert standin.launches["_thnn_fused_lstm_cell"] == 2


def test_a_graph_replays_on_the_memory_that_it_captured(standin):
    total, graph, step = ones(), torch.cuda.CUDAGraph(), 1
    with torch.cuda.graph(graph):
        doubled = total.add_(step) * 2
    step = 100
    standin.clear()
    graph.replay()
    graph.replay()
    assert standin.launches == {"graph": 2}
    assert doubled.tolist() == [6, 6, 6]
    with pytest.raises(RuntimeError, match="cannot wait"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        total.sum().item()
