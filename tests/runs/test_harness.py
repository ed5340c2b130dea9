"""The main job: its outputs, its fairness, and its settings."""

import copy
import hashlib
import json
import shutil

import attrs
import pytest
import torch
from helpers import QUICK, SHORT, errors, mind, results, rows, sets

import memops
from benchmarks.datasets import video
from benchmarks.planning.request import assignment
from memops.files.state import flatten
from memops.nn.learner import Learner

CONTROLS = {"frozen", "mean", "nearest", "warp", "codec"}


def digest(tensors):
    return hashlib.sha256(b"".join(tensor.detach().numpy().tobytes() for tensor in tensors)).hexdigest()


@pytest.mark.usefixtures("with_controls")
def test_every_memory_gets_the_same_backbone_samples_steps_noise_and_budget(tmp_path, monkeypatch):
    seen, forward, sample = {}, Learner.forward, memops.rollout._sample

    def training(self, batch):
        log = seen.setdefault(self.model.config.memory.name, [digest(self.model.backbone.parameters())])
        history = attrs.evolve(batch.history, depth=None)  # only the memories that ask for depth get it
        drawn = flatten([history, batch.target, batch.noise, batch.level, batch.probe])[0]
        log.append((digest(drawn.values()), batch.read_seed, self.model.memory.budget))
        return forward(self, batch)

    def sampling(rollouts, chunks):
        config = rollouts[0].model.config
        seen[config.memory.name] += [(digest([chunk.noisy.latents]), config.sampler) for chunk in chunks]
        return sample(rollouts, chunks)

    monkeypatch.setattr(Learner, "forward", training)
    monkeypatch.setattr(memops.rollout, "_sample", sampling)
    assert mind("--memory", "all", *QUICK, "--out", tmp_path) == 0
    assert list(seen) == memops.list_operators() and len(set(seen["gim"])) == 1 + 2 + 4
    assert all(log == seen["gim"] for log in seen.values())

    found = rows(tmp_path)
    assert set(found) == set(seen) | CONTROLS
    for name in seen:
        cost = found[name]["cost"]
        assert 0 < cost["tokens"] <= 96 and min(cost["state_bytes"], cost["train_seconds"], cost["chunk_seconds"]) > 0
        assert (cost["parameters"] == 0) == (
            name in ("context-as-memory", "uniform", "recent", "sink", "worldplay", "vmem")
        )


def test_a_short_run_learns_to_use_its_memory(tmp_path):
    size = sets(world__train_clips=60, world__test_clips=6, world__context=18, world__future=10, monitor__clips=0)
    assert mind("--steps", 120, "--swapped", "--metrics", "psnr", *size, "--out", tmp_path) == 0
    psnr = {name: row["metrics"]["psnr"] for name, row in rows(tmp_path).items()}
    assert psnr["gim"] > psnr["gim (another clip's memory)"] + 1


@pytest.mark.usefixtures("with_charts", "with_previews", "with_timing", "with_controls")
def test_the_default_run_prunes_and_writes_what_it_promises(tmp_path, capsys):
    size = sets(world__train_clips=2, world__test_clips=1)
    assert mind("--memory", "GIM", "--steps", 1, *size, "--out", tmp_path) == 0
    found, row = results(tmp_path), rows(tmp_path)["gim"]
    assert found["format"] == 1 and "not MIND" in found["protocol"]["data"] and found["protocol"]["size"] == [48, 64]
    assert row["memory"]["config"]["keep"] < found["config"]["world"]["context"] and row["teacher"] == "oracle"
    assert {name for name, value in row["metrics"].items() if value is None} == set(row["missing"])
    assert row["estimator"] == "direct" and row["floor"]["rpe_rot"] < row["metrics"]["rpe_rot"]
    (path,) = tmp_path.glob("rows/gim/seed-0/1st_data/mem_test/*/video.mp4")
    assert video.probe(path).frames == row["clips"][0]["frames"] == 24
    assert f"{row['metrics']['psnr']:.2f}" in capsys.readouterr().out


@pytest.mark.usefixtures("with_controls")
def test_the_truth_after_the_mark_does_not_reach_a_rollout(exported, tmp_path):
    films = []
    for shade in (0, 255):
        root, out = shutil.copytree(exported, tmp_path / str(shade)), tmp_path / f"{shade}-run"
        for path in root.glob("1st_data/test/*/*/video.mp4"):
            frames = list(video.read(path))
            video.write(path, frames[:10] + [frame ^ shade for frame in frames[10:]], 8)
        assert mind("--memory", "gim,sweep", "--data", root, "--teacher", "colour", *QUICK, "--out", out) == 0
        films.append({path.relative_to(out): path.read_bytes() for path in out.glob("rows/**/video.mp4")})
    assert {path.parts[1] for path in films[0] if films[0][path] != films[1][path]} == {"codec"}


@pytest.mark.usefixtures("with_controls", "with_charts", "with_previews")
def test_third_person_with_the_action_space_and_mirror_tests(tmp_path):
    tests = sets(data__tests="mem_test,action_space_test,mirror_test")
    assert mind("--perspective", "3rd", *QUICK, *tests, "--out", tmp_path) == 0
    found = rows(tmp_path)
    assert found["gim"]["perspective"] == "3rd" and len(found["gim"]["tests"]["action_space_test"]["clips"]) == 2
    mirror = {name: row["tests"]["mirror_test"]["metrics"]["psnr"] for name, row in found.items()}
    assert mirror["codec"] == 100 and mirror["gim"] < 40 and mirror["frozen"] is None


def test_ablations_share_their_default(tmp_path, capsys):
    asked = [word for name in ("geometry", "pruning", "compact") for word in ("--ablation", name)]
    assert mind(*asked, *QUICK, "--out", tmp_path) == 0
    tables = results(tmp_path)["ablations"]
    assert [len(names) for names in tables.values()] == [3, 3, 4] and {names[0] for names in tables.values()} == {"gim"}
    assert capsys.readouterr().err.count("training: 2/2") == 8
    assert all(title in (tmp_path / "tables.md").read_text() for title in ("Geometry loss", "Pruning", "Compact"))


def test_generate_makes_the_video_of_a_full_run(exported, tmp_path):
    assert mind("--data", exported, "--memory", "ssm", *QUICK, "--out", tmp_path) == 0
    clip, row = next(exported.glob("1st_data/test/mem_test/*")), tmp_path / "rows/ssm/seed-0"
    assert mind("generate", "--checkpoint", row / "checkpoint", "--clip", clip, "--out", tmp_path / "one.mp4") == 0
    assert (tmp_path / "one.mp4").read_bytes() == (row / "1st_data/mem_test" / clip.name / "video.mp4").read_bytes()


def test_only_the_newest_history_drifts(exported, tmp_path, monkeypatch):
    batches, forward = [], Learner.forward
    monkeypatch.setattr(Learner, "forward", lambda self, batch: batches.append(batch) or forward(self, batch))
    for name, change in (("drifting", sets(train__drift=0.6)), ("clean", sets(train__drift=0))):
        assert mind("--memory", "recent", "--data", exported, *QUICK, *change, "--out", tmp_path / name) == 0
    for drifting, clean in zip(batches[:2], batches[2:], strict=True):
        assert torch.equal(drifting.target.latents, clean.target.latents) and clean.history.observed.all()
        error = (drifting.history.latents - clean.history.latents).flatten(2).norm(dim=2)
        assert torch.equal(error == 0, drifting.history.observed) and (error.diff() >= 0).all()
        assert error[:, -1].any() and not error[:, 0].any()


def test_a_training_step_decodes_no_video(exported, probe, tmp_path, monkeypatch):
    probe.in_training.append(lambda: monkeypatch.setattr(video, "_open", None))
    probe.in_rollouts.append(monkeypatch.undo)
    words = ["--plugin", "probe", "--memory", "probe:objective=geometry", "--teacher", "colour"]
    assert mind("--data", exported, *words, *QUICK, "--out", tmp_path) == 0


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        (["--memory", "gmi"], "Did you mean 'gim'?"),
        (sets(memory__strid=4), "Did you mean 'stride'?"),
        (sets(steps=4), "Did you mean 'train.steps'?"),
        (sets(memory__stride=2.5), "expected a whole number"),
        (sets(train__recolour="no"), "expected true or false"),
        (["--teacher", "dino"], "Did you mean 'dinov2'?"),
    ],
)
def test_a_slip_gets_a_suggestion(words, advice, tmp_path, capsys):
    assert mind(*words, *SHORT, "--out", tmp_path / "out") == 2
    (line,) = errors(capsys)
    assert advice in line and not (tmp_path / "out").exists()


def test_false_is_false():
    assert assignment("x=false") == assignment("x=False") == ("x", False)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_file_as_windows_saves_it(encoding, tmp_path):
    text = json.dumps({"world": {"train_clips": 1, "test_clips": 1, "context": 3, "future": 2}}, indent=1)
    (tmp_path / "config.json").write_text(text, encoding, newline="\r\n")
    assert mind("export", "--config", tmp_path / "config.json", "--out", tmp_path) == 0
    assert [video.probe(path).frames for path in tmp_path.glob("1st_data/train/*/video.mp4")] == [5]


def test_muon_follows_torchs():
    from benchmarks.training.optimisers import Muon

    torch.manual_seed(0)
    ours = [torch.nn.Parameter(torch.zeros(shape)) for shape in ((32, 48), (48, 32))]
    theirs = copy.deepcopy(ours)
    optimisers = Muon(ours, lr=0.01), torch.optim.Muon(theirs, lr=0.01, weight_decay=0)
    for _ in range(3):
        for a, b in zip(ours, theirs):
            a.grad = torch.randn_like(a)
            b.grad = a.grad.clone()
        for optimiser in optimisers:
            optimiser.step()
    assert all((a - b).norm() < 0.05 * b.norm() for a, b in zip(ours, theirs))
