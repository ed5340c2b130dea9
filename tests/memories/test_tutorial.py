"""The plugin guide's learned memory, put together as a reader would."""

import re

import pytest
import torch
from helpers import QUICK, ROOT, mind, random_frames, rows, small_model

import memops


@pytest.fixture
def plugin(tmp_path):
    guide = (ROOT / "docs/plugins.md").read_text(encoding="utf-8")
    steps = guide.split("## A learned memory, step by step")[1].split("### Check it")[0]
    path = tmp_path / "slots.py"
    path.write_text("\n\n".join(re.findall(r"```python\n(.*?)```", steps, re.DOTALL)), encoding="utf-8")
    return path


@pytest.mark.filterwarnings("error:.*short ones")
def test_it_is_under_sixty_lines_and_keeps_the_contract(plugin):
    assert len(plugin.read_text(encoding="utf-8").splitlines()) < 60
    memops.load_plugin(plugin)
    memops.testing.check_operator("slots")


def test_its_own_loss_teaches_it_the_history(plugin):
    memops.load_plugin(plugin)
    model, history = small_model("slots"), random_frames(2)
    optimiser, losses = torch.optim.Adam(model.memory.parameters(), lr=0.03), []
    for _ in range(60):
        loss = model.memory_losses(model.write(None, history), history)["recollection"]
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        losses.append(loss.item())
    assert losses[-1] < 0.8 * losses[0]


def test_the_command_trains_it_and_logs_its_loss(plugin, tmp_path):
    assert mind("--plugin", plugin, "--memory", "slots", "--out", tmp_path / "out", *QUICK) == 0
    assert "recollection" in str(rows(tmp_path / "out")["slots"])
