"""The simulator itself: it refuses what CUDA refuses, casts as CUDA casts, and counts rightly."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import memops

from .device import computed_by
from .ledger import Ledger

MIXED = "same device"
pytestmark = pytest.mark.usefixtures("simulated_only")


class Faded(memops.MemoryOperator):
    """A planted fault: `fade` is made on the host, wherever the tokens are."""

    def read(self, state, target, embed, generator):
        values = embed.patches(state.latents[:, -1:])
        fade = torch.linspace(0.5, 1, values.shape[-1])
        return memops.Tokens.from_grid(values * fade)


def test_a_planted_device_fault_runs_on_a_cpu_and_is_caught_here(gpu):
    shape = (4, 8, 12)
    memory, embed = Faded(None, width=16, latent_shape=shape, budget=24), memops.PatchEmbed(16, shape)
    history = memops.Frames(torch.zeros(1, 1, *shape), memops.Cameras.from_c2w(torch.eye(4)[None]))
    assert len(memory.read(history, history.cameras, embed, torch.Generator())) == 24
    with pytest.raises(RuntimeError, match=MIXED):
        memory.read(history, history.cameras, embed.to(gpu), torch.Generator())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda host, device: torch.cat([host, device]), MIXED),
        (lambda host, device: host @ device, MIXED),
        (lambda host, device: host.add_(device.sum()), MIXED),
        (lambda host, device: device.index_select(0, host.long()), MIXED),
        (lambda host, device: host[device.long()], "indices should be"),
        (lambda host, device: device.numpy(), "to numpy"),
        (lambda host, device: torch.rand(2, device=device.device, generator=torch.Generator()), "generator"),
        (lambda host, device: F.layer_norm(device.bfloat16(), (3,), device), "input's type"),
    ],
)
def test_it_refuses_what_cuda_refuses(gpu, call, message):
    with pytest.raises((RuntimeError, TypeError), match=message):
        call(torch.ones(3), torch.ones(3, device=gpu))


def test_it_allows_what_cuda_allows(gpu):
    values = torch.tensor([1.0, 2.0, 3.0], device=gpu)
    assert values.device == gpu and values.to(gpu) is values
    assert (values * torch.tensor(2.0)).tolist() == [2, 4, 6]
    assert values[torch.tensor([2, 0])].tolist() == [3, 1]
    assert torch.zeros(3).copy_(values).numpy().tolist() == [1, 2, 3]
    with torch.device(gpu):
        assert torch.arange(3).is_cuda and not torch.arange(3, device="cpu").is_cuda


def test_autocast_follows_cudas_rules_and_spares_the_host(gpu):
    x = torch.randn(4, 4, device=gpu)
    with torch.autocast("cuda", torch.bfloat16):
        product = x @ x
        assert product.dtype == F.scaled_dot_product_attention(*[x[None, None]] * 3).dtype == torch.bfloat16
        # A CPU's autocast would leave these three in bfloat16.
        assert product.exp().dtype == product.sum().dtype == F.layer_norm(product, (4,)).dtype == torch.float32
        assert (x.cpu() @ x.cpu()).dtype == torch.float32
    assert (x @ x).dtype == torch.float32


def test_gradients_are_the_cpus(gpu):
    on_host = nn.Sequential(nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0), nn.RMSNorm(8), nn.Linear(8, 1))
    on_device, x = copy.deepcopy(on_host).to(gpu), torch.randn(5, 2, 8)
    on_host(x).square().sum().backward()
    on_device(x.to(gpu)).square().sum().backward()
    for ours, theirs in zip(on_device.parameters(), on_host.parameters()):
        assert ours.grad.is_cuda
        torch.testing.assert_close(ours.grad.cpu(), theirs.grad, atol=1e-4, rtol=1e-4)


def test_the_ledger_counts_a_storage_once_and_until_it_is_freed(gpu):
    with computed_by(Ledger()) as ledger:
        large = torch.zeros(10**9, device=gpu)
        view = large[::2]
        assert ledger.live == 4 * 10**9
        half = large.bfloat16()
        del large, view
        assert (ledger.live, ledger.peak) == (half.nbytes, 6 * 10**9)


def test_the_ledger_sees_what_backward_keeps_and_what_recomputation_saves(gpu):
    def kept(run):
        with computed_by(Ledger()) as ledger:
            x = torch.zeros(1000, device=gpu, requires_grad=True)
            y = run(lambda x: x.sin().sin().sin(), x)
            return (ledger.live - x.nbytes - y.nbytes) // x.nbytes

    assert kept(lambda function, x: function(x)) == 2
    assert kept(lambda function, x: checkpoint(function, x, use_reentrant=False)) == 0


def test_the_ledgers_flops_are_torchs_and_attention_holds_no_scores(gpu):
    def step(device):
        x = torch.zeros(1, 2, 4096, 8, device=device, requires_grad=True)
        F.scaled_dot_product_attention(x @ x[0, 0, :8], x, x).sum()

    with FlopCounterMode(display=False) as counter:
        step("meta")
    with computed_by(Ledger()) as ledger:
        step(gpu)
    assert ledger.flops == counter.get_total_flops() > 0
    assert ledger.peak < 4096**2
