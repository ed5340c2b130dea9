"""The models that ship with the package."""

import pytest
from helpers import ROOT, mind

from memops import WorldModel, harness

STARTERS = ROOT / "memops/starters"


def test_they_are_small_and_each_card_has_the_command_that_made_it():
    assert sum(path.stat().st_size for path in STARTERS.rglob("*")) < 25e6
    for name in ("gim", "context-as-memory", "causal"):
        assert f"benchmarks.mind starter {name} " in (STARTERS / name / "README.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("name", ["gim", "context-as-memory"])
@pytest.mark.usefixtures("with_controls")
def test_a_memorys_starter_beats_copying_on_rooms_of_another_seed(name):
    assert WorldModel.from_pretrained(f"starter:{name}").config.memory.name == name
    found = harness.evaluate(f"starter:{name}", metrics="psnr", settings={"world.seed": 77, "world.test_clips": 4})
    assert found.row(name).metrics["psnr"] > found.row("nearest").metrics["psnr"] + 1


def test_its_command_writes_a_checkpoint_like_it(tmp_path):
    small = ["--set", "train.steps=1", "--set", "world.train_clips=2", "--set", "monitor.clips=0"]
    assert mind("starter", "gim", *small, "--set", "world.test_clips=1", "--out", tmp_path / "gim") == 0
    assert WorldModel.from_pretrained(tmp_path / "gim").config == WorldModel.from_pretrained("starter:gim").config
    shipped = {path.name for path in (STARTERS / "gim").iterdir()} - {"README.md"}
    assert {path.name for path in tmp_path.glob("*/*")} == shipped
