"""Self-Forcing's, Causal Forcing's and LongLive's files, as their authors publish them and as they go wrong."""

import logging
import shutil
import zipfile
from pathlib import Path

import pytest
import torch
from helpers import DATA

from memops import MemopsError
from memops.causal.model import CausalModel

FOLDER = DATA / "causal-wan"
SELF_FORCING, LONGLIVE, LORA = (FOLDER / name for name in ("self_forcing_dmd.pt", "longlive_base.pt", "lora.pt"))
EMA = torch.load(SELF_FORCING, weights_only=True)["generator_ema"]
OTHER = torch.load(LONGLIVE, weights_only=True)["generator"]
ADAPTER = torch.load(LORA, weights_only=True)["generator_lora"]
QUERY = "model.blocks.0.self_attn.q.weight"


def load(source, **options):
    return CausalModel.from_pretrained(source, settings={"backbone.heads": 2} | options.pop("settings", {}), **options)


def query(model):
    return model.backbone.blocks[0].attn1.to_q.weight


def saved(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(content, path)
    return path


def renamed(weights, old, new):
    return {name.replace(old, new, 1): tensor for name, tensor in weights.items()}


def without(weights, part):
    return {name: tensor for name, tensor in weights.items() if part not in name}


@pytest.mark.parametrize(
    "content",
    [
        {"generator_ema": EMA, "generator": OTHER, "critic": OTHER, "step": 7},
        {"generator": renamed(EMA, "model.", "model._fsdp_wrapped_module.")},
        {"model": renamed(EMA, "blocks.0.", "blocks.0._fsdp_wrapped_module.")},
        renamed(EMA, "model.", ""),
        {"generator": {name: tensor.bfloat16() for name, tensor in EMA.items()}},
    ],
    ids=["training state", "sharded", "sharded blocks", "bare", "bfloat16"],
)
def test_each_layout_gives_the_same_weights(content, tmp_path):
    ours, expected = load(saved(tmp_path / "my model.pt", content)), load(SELF_FORCING)
    for name, weight in expected.state_dict().items():
        assert ours.state_dict()[name].bfloat16().equal(weight.bfloat16())


@pytest.mark.parametrize(
    ("file", "entries", "read", "block", "steps"),
    [
        ("chunkwise/causal_forcing.pt", ["generator", "generator_ema"], "generator", 3, (4, 4)),
        ("framewise/causal_forcing.pt", ["generator", "generator_ema"], "generator_ema", 1, (4, 4)),
        ("moved/causal_forcing.pt", ["generator"], "generator", 3, (4, 4)),
        ("moved/causal_forcing.pt", ["generator_ema"], "generator_ema", 1, (4, 4)),
        ("moved/framewise-2step.pt", ["generator_ema"], "generator_ema", 1, (4, 2)),
        ("causal-forcing++/framewise-1step.pt", ["generator_ema"], "generator_ema", 1, (4, 1)),
    ],
)
def test_causal_forcings_files_get_their_authors_settings(file, entries, read, block, steps, tmp_path):
    model = load(saved(tmp_path / file, {entry: EMA if entry == read else OTHER for entry in entries}))
    sampler = model.config.sampler
    assert query(model).equal(EMA[QUERY]) and model.config.block == block
    assert (len(sampler.sigmas(is_first=True)), len(sampler.sigmas())) == steps


@pytest.mark.parametrize(("alpha", "scale"), [(None, 1), (6, 3)])
def test_a_bare_lora_is_merged_at_alpha_over_rank(alpha, scale, tmp_path):
    model = load(LONGLIVE, lora=saved(tmp_path / "bare.pt", ADAPTER), settings={"lora.alpha": alpha})
    down, up = (ADAPTER[f"base_model.model.blocks.0.self_attn.q.lora_{half}.weight"] for half in "AB")
    torch.testing.assert_close(query(model), OTHER[QUERY] + scale * up @ down)


def test_longlive_without_its_lora_is_warned_of(caplog):
    with caplog.at_level(logging.WARNING, "memops"):
        assert query(load(LONGLIVE)).equal(OTHER[QUERY])
    assert "models/lora.pt" in caplog.text


def test_a_hub_id_downloads_only_the_files_that_are_needed(tmp_path, monkeypatch):
    asked = []
    (tmp_path / "models").mkdir()
    for file in (LONGLIVE, LORA):
        shutil.copy(file, tmp_path / "models")

    def download(hub_id, revision, allow_patterns):
        asked.append((hub_id, revision, allow_patterns))
        return tmp_path

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    longlive, expected = "Efficient-Large-Model/LongLive-1.3B", query(load(LONGLIVE, lora=LORA))
    model = load(longlive, revision="v1")
    assert query(model).equal(expected) and (model.config.policy, model.config.budget) == ("sink", 9)
    assert query(load("me/mine/models/longlive_base.pt", lora="me/mine/models/lora.pt")).equal(expected)
    assert query(load(tmp_path)).equal(expected)
    assert asked == [
        (longlive, "v1", ["models/longlive_base.pt", "models/lora.pt"]),
        ("me/mine", None, ["models/longlive_base.pt"]),
        ("me/mine", None, ["models/lora.pt"]),
    ]


class Trap:
    """Unpickling it makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_files_code_never_runs(tmp_path):
    content = {"generator": EMA, "config": Trap(tmp_path / "ran")}
    with pytest.raises(MemopsError, match="could run its code"):
        load(saved(tmp_path / "a.pt", content))
    with pytest.raises(MemopsError, match="could run its code"):
        load(SELF_FORCING, lora=tmp_path / "a.pt")
    torch.save(content, tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    with pytest.raises(MemopsError, match="not a PyTorch checkpoint"):
        load(tmp_path / "old.pt")
    with zipfile.ZipFile(tmp_path / "a.pt", "a") as archive:
        archive.writestr("a/constants.pkl", b"")
    with pytest.raises(MemopsError, match="TorchScript"):
        load(tmp_path / "a.pt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[: len(data) // 2],
        lambda data: data[:60_000] + bytes(1000) + data[61_000:],
        lambda data: b"",
        lambda data: b"version https://git-lfs.github.com/spec/v1\n",
    ],
    ids=["cut", "zeroed", "empty", "pointer"],
)
def test_a_damaged_file_is_named(damage, tmp_path):
    (tmp_path / "a.pt").write_bytes(damage(SELF_FORCING.read_bytes()))
    with pytest.raises(MemopsError, match=r"a\.pt: is cut off, damaged"):
        load(tmp_path / "a.pt")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"generator_lora": ADAPTER}, "is a LoRA"),
        (ADAPTER, "is a LoRA"),
        ({"critic": EMA}, "holds no Wan2.1 generator, but critic"),
        (torch.nn.Linear(2, 2).state_dict(), "holds no Wan2.1 generator, but weight, bias"),
        (torch.zeros(3), "holds a Tensor"),
        (without(EMA, "head.head"), "lacks head.head.weight"),
        (without(EMA, "blocks.1.ffn.2.bias"), "lacks blocks.1.ffn.net.2.bias"),
        (EMA | {"model.blocks.0.camera.weight": torch.ones(1)}, "unexpected blocks.0.camera.weight"),
        (EMA | {"model.patch_embedding.weight": torch.ones(28, 9, 1, 2, 2)}, "not a text-to-video"),
        (EMA | {QUERY: EMA[QUERY] * torch.nan}, "to_q.weight holds NaN"),
    ],
)
def test_a_wrong_file_is_named(content, message, tmp_path):
    with pytest.raises(MemopsError, match=message):
        load(saved(tmp_path / "a.pt", content))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"generator": EMA}, "holds no LoRA"),
        (EMA, "not a plain LoRA"),
        (without(ADAPTER, "0.self_attn.q.lora_B"), "has only lora_A of blocks.0.self_attn.q"),
        (renamed(ADAPTER, "blocks.1.", "blocks.29."), "adapts another model"),
        ({name: tensor[:, :1] for name, tensor in ADAPTER.items()}, "adapts another model"),
    ],
)
def test_a_wrong_lora_is_named(content, message, tmp_path):
    with pytest.raises(MemopsError, match=message):
        load(LONGLIVE, lora=saved(tmp_path / "a.pt", content))


def test_what_no_file_says_is_asked_for(tmp_path):
    with pytest.raises(MemopsError, match=r"Set backbone\.heads"):
        CausalModel.from_pretrained(SELF_FORCING)
    with pytest.raises(MemopsError, match="no such file"):
        load(str(tmp_path / "absent.pt"))
    with pytest.raises(MemopsError, match=r"'train\.steps' is not a setting"):
        load(SELF_FORCING, settings={"train.steps": 3})
