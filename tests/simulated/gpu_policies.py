"""Every cache policy on a GPU: its results, its waits, and where its archive is."""

import pytest
import torch

from memops import KVCache, create_policy, list_policies
from memops.files.state import flatten, unflatten
from memops.kv.trial import Trial

from .traffic import watched

BLOCKS = 5


def trial_on(device, name):
    return Trial(KVCache(create_policy(name, budget=4)), device=device)


@pytest.mark.parametrize("name", list_policies())
def test_attention_never_waits_and_a_resumed_cache_gives_the_cpus_results(gpu, name):
    on_cpu, first, resumed = trial_on("cpu", name), trial_on(gpu, name), trial_on(gpu, name)
    on_cpu.run(BLOCKS), first.run(BLOCKS)
    tensors, outline = flatten(first.cache.state())
    resumed.cache.load_state(unflatten({key: tensor.cpu() for key, tensor in tensors.items()}, outline, gpu))

    resumed.begin(2)
    inputs = resumed.inputs(2)
    with watched() as traffic:
        mixed = [resumed.cache.attend(layer, *own) for layer, own in enumerate(inputs)]
        resumed.cache.read(0)
    assert traffic.waits == []
    torch.testing.assert_close(torch.stack(mixed, 1).cpu(), on_cpu.block(2))


def test_the_devices_bytes_leave_out_an_archive_that_is_on_the_host(gpu):
    trial = trial_on(gpu, "camera")
    trial.run(BLOCKS)
    tensors = flatten(trial.cache.state())[0].values()
    assert sum(tensor.nbytes for tensor in tensors if tensor.is_cuda) == trial.cache.device_bytes
    assert sum(tensor.nbytes for tensor in tensors if not tensor.is_cuda) >= trial.cache.host_bytes > 0
