"""Outside models, and our own rows on `loops`, through the command."""

import json
import re
import shlex
import sys
import time

import psutil
import pytest
import scripted_models as scripted
import stand_in_model
import torch
import warm
from helpers import ROOT, SHORT, errors, mind, rows, sets
from PIL import Image

from benchmarks.datasets import video
from benchmarks.datasets.loops import Loops
from memops import harness

SMALL = {"data.size": [48, 64], "data.fps": 8, "data.speed": 120, "data.frames": 41, "world.test_clips": 3}
LOOPS = ["--data", "loops", *(word for key, value in SMALL.items() for word in ("--set", f"{key}={value}"))]
STAND_IN = shlex.join([sys.executable, str(ROOT / "tests/stand_in_model.py")])


@pytest.fixture(autouse=True)
def cheap(monkeypatch):
    """Leave out the networks that `consistency` would download."""
    monkeypatch.setitem(Loops.for_outside_models, "score.download", False)


def command(form, more=""):
    save = "{out_folder}" if form == "worldplay" else "{out}"
    run = (
        f"{STAND_IN} {form} --image {{image}} --path {{path}} --frames {{frames}} --seed {{seed}} --save {save} {more}"
    )
    return ["--model", f"command:form={form}:height=48:width=80:run={run}"]


def clip_scores(out, name="command"):
    return [(clip["name"], clip["metrics"], clip["pairs"]) for clip in rows(out)[name]["clips"]]


@pytest.mark.parametrize("form", ["plain", "lingbot", "worldplay"])
def test_a_program_that_reads_a_form_and_remembers_scores_high(form, tmp_path):
    assert mind(*LOOPS, *sets(world__test_clips=1, data__returns="loop"), *command(form), "--out", tmp_path) == 0
    found = rows(tmp_path)
    assert list(found) == ["command", "frozen"] and found["command"]["kind"] == "model"
    assert found["command"]["metrics"]["consistency"] > 0.8 and found["command"]["metrics"]["path_following"] > 0.9
    assert found["frozen"]["metrics"]["consistency"] == 0


def test_a_killed_run_goes_on_from_its_last_finished_clip(tmp_path):
    hang, calls = tmp_path / "hang", tmp_path / "calls.log"
    hang.mkdir()
    (hang / "mem-test-0002-loop").touch()
    words = [*LOOPS, *sets(score__download=False), "--jobs", "1"]
    words += command("plain", shlex.join(["--calls", str(tmp_path / "calls"), "--hang-at", str(hang)]))
    process = warm.start("-m", "lean", *words, "--out", tmp_path / "killed")
    while not (hang / "worker").exists():
        assert process.is_alive()
        time.sleep(0.1)
    for victim in [process, *psutil.Process(process.pid).children(recursive=True)]:
        victim.kill()
    process.join()

    (hang / "mem-test-0002-loop").unlink()
    assert mind(*words, "--out", tmp_path / "killed") == 0
    assert mind(*words, "--out", tmp_path / "killed") == 0
    assert [json.loads(line)[0].split("-")[2] for line in calls.read_text().splitlines()] == [
        "0000",
        "0001",
        "0002",
        "0002",
    ]
    assert mind(*words, "--out", tmp_path / "whole") == 0
    assert clip_scores(tmp_path / "killed") == clip_scores(tmp_path / "whole")


def test_videos_made_elsewhere_score_as_the_same_program_does_here(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photos").mkdir()
    Image.fromarray(scripted.panoramas()[0].numpy()).save("photos/hall.png")
    clips = [*LOOPS, *sets(data__images="photos", world__test_clips=2)]
    draft = tmp_path / "inputs/.draft-left-by-a-kill"
    draft.parent.mkdir()
    draft.touch()
    assert mind("export", *clips, "--form", "lingbot:height=48:width=80", "--out", "inputs") == 0
    assert not draft.exists()
    assert mind(*clips, *command("lingbot"), "--out", "here") == 0
    assert mind("export", *clips, "--out", "inputs") == 2 and "already holds an export" in errors(capsys)[-1]

    (tmp_path / "videos").mkdir()
    monkeypatch.chdir(tmp_path / "videos")
    score = ["score", "--data", "../inputs", "--pred", ".", "--out", "../there"]

    def make(clip, drop=0):
        files = ["--image", f"../inputs/{clip['name']}/image.png", "--path", f"../inputs/{clip['path']}"]
        numbers = ["--frames", str(clip["frames"]), "--seed", str(clip["seed"]), "--drop", str(drop)]
        stand_in_model.main(["lingbot", *files, *numbers, "--save", f"{clip['name']}.mp4"])

    first, second = json.loads((tmp_path / "inputs/export.json").read_text())["clips"]
    make(first, drop=4)
    assert mind(*score) == 2
    assert re.search("no video for 1 of the 2 clips.*has 77 frames, and its path has 81", " ".join(errors(capsys)))
    make(first)
    make(second)
    assert mind(*score) == 0
    assert mind(*score, "--name", 'a "second", row') == 0
    assert list(rows(tmp_path / "there"))[:2] == ['a "second", row', "videos"]
    assert clip_scores(tmp_path / "there", "videos") == clip_scores(tmp_path / "here")

    Image.new("RGB", (64, 48)).save("../photos/hall.png")
    assert mind(*score[:-1], "../again") == 2 and "no longer those that were exported" in errors(capsys)[-1]


@pytest.fixture
def sana_wm(tmp_path):
    """A tiny random pipeline, saved by diffusers in the hub's layout."""
    diffusers = pytest.importorskip("diffusers", minversion="0.43")
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import Gemma2Config, Gemma2Model, PreTrainedTokenizerFast

    torch.manual_seed(0)
    words = Tokenizer(models.WordLevel({"<pad>": 0, "<unk>": 1, "room": 2}, unk_token="<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 4}
    transformer = diffusers.SanaWMTransformer3DModel(
        in_channels=4,
        num_layers=2,
        hidden_size=32,
        num_attention_heads=2,
        linear_head_dim=16,
        softmax_every_n=2,
        caption_channels=8,
    )
    for parameter in transformer.parameters():
        if not parameter.any():
            torch.nn.init.normal_(parameter, std=0.1)
    diffusers.SanaWMPipeline(
        tokenizer=PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>"),
        text_encoder=Gemma2Model(
            Gemma2Config(vocab_size=3, hidden_size=8, intermediate_size=8, num_hidden_layers=1, **heads)
        ),
        vae=diffusers.AutoencoderKLLTX2Video(
            latent_channels=4,
            block_out_channels=(8, 16, 32, 64),
            decoder_block_out_channels=(16, 32, 64),
            layers_per_block=(1, 1, 1, 1, 1),
            decoder_layers_per_block=(1, 1, 1, 1),
            spatial_compression_ratio=32,
            temporal_compression_ratio=8,
        ),
        transformer=transformer,
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
    ).save_pretrained(tmp_path / "sana")
    return tmp_path / "sana"


def test_a_tiny_sana_wm_makes_every_frame_of_a_path_that_is_not_its_length(sana_wm, tmp_path):
    words = [*LOOPS, *sets(data__fps=16, data__speed=240, data__frames=28, data__returns="back", world__test_clips=1)]
    model = f"sana-wm:weights={sana_wm}:height=64:width=96:steps=1"
    assert mind(*words, "--model", model, "--out", tmp_path / "out") == 0
    (row, *_) = rows(tmp_path / "out").values()
    (path,) = (tmp_path / "out" / row["folder"]).rglob("video.mp4")
    assert (video.probe(path).frames, video.probe(path).size) == (27, (72, 96))
    assert row["clips"][0]["ignores_path"] and not row["clips"][0]["still"]


class Holds(harness.VideoModel):
    def generate(self, shot):
        return [shot.image] * len(shot)


class Watches(Holds):
    context_frames = None


def test_one_image_is_enough_for_mind_and_not_for_the_suite(exported, tmp_path, capsys):
    assert mind("--data", "suite", *SHORT, *command("plain"), "--out", tmp_path / "suite") == 2
    assert re.search("starts from one image.*--data loops", errors(capsys)[0]) and not (tmp_path / "suite").exists()
    on_mind = harness.run(model=Holds, data=exported, metrics="psnr", out=tmp_path / "mind")
    assert on_mind.row("holds").metrics["psnr"] == pytest.approx(on_mind.row("frozen").metrics["psnr"], abs=0.01)
    settings = {"world.test_clips": 1, "world.context": 12, "world.future": 2, "data.gap": 4}
    on_suite = harness.run(model=Watches, data="suite", metrics="psnr", settings=settings, out=tmp_path / "suite")
    assert on_suite.row("watches", task="gap").metrics["psnr"] > 5


def test_our_own_memories_and_policies_run_on_loops(tmp_path):
    short = sets(world__train_clips=2, world__context=10, world__future=4, world__test_clips=1, data__frames=25)
    assert mind("--data", "loops", *short, "--memory", "mosaic", "--steps", 1, "--out", tmp_path / "memory") == 0
    assert 0 <= rows(tmp_path / "memory")["mosaic"]["metrics"]["consistency"] < 0.3
    assert mind("--data", "loops", *short, "--policy", "full", "--out", tmp_path / "policy") == 0
    assert rows(tmp_path / "policy")["policy:full"]["clips"][0]["pairs"][0]["likeness"] > 0.3


@pytest.mark.usefixtures("with_charts", "with_previews")
def test_the_report_of_a_function_flags_it_and_shows_its_worst_pairs_first(tmp_path):
    def model(clip):
        script = {"back": scripted.remembers, "circle": scripted.hashes_the_pose, "loop": scripted.blurs}
        return script[clip.name.rpartition("-")[2]](clip)

    results = harness.evaluate(model, name="<mixed>", data="loops", settings=SMALL, out=tmp_path)
    assert "<mixed> ignores the path in 1 of 3 videos" in str(results)
    assert "less detail than the start image has in 1 of 3 videos" in str(results)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "&lt;mixed&gt; ignores the path in 1 of 3 videos" in page and "<mixed>" not in page
    assert re.findall(r'alt="Frames \d+ and \d+ of mem-test-\d+-(\w+)"', page) == ["circle", "loop", "back"]
    curves = page.partition("Consistency against the time out of view")[2]
    assert re.findall('alt="([^"]*)"', curves)[:3] == ["Turning back", "Completing a circle", "Walking a loop"]


def test_the_guides_example_finds_when_its_model_forgets(tmp_path, monkeypatch):
    guide = (ROOT / "docs/outside-models.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", guide, re.DOTALL)[1], names := {"__name__": "sample"})
    (frames,) = re.findall(r"panorama forgets after about [\d.]+ s \((\d+) frames\)", str(names["results"]))
    assert int(frames) == pytest.approx(40, rel=0.25) and (tmp_path / "runs/panorama/report.html").exists()
