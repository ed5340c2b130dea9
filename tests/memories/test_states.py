"""States are no larger than they must be, never change once made, and belong to their weights."""

import attrs
import pytest
import torch
from helpers import DATA, random_frames, small_model, walk
from safetensors.torch import load_file
from torch import nn

import memops
from memops import Cameras, Codec, Frames, MemopsError, Rollout, WorldModel
from memops.config import Choice
from memops.files.state import size_in_bytes
from memops.guards.weights import alike
from memops.registry import registry


@pytest.fixture(scope="module")
def keeps_all():
    return small_model("uniform")


def started(model, count=6):
    rollout = Rollout(model)
    rollout.observe(random_frames(count))
    return rollout


def written(model, parts):
    """The state after each part."""
    states = [None]
    for part in parts:
        states.append(model.write(states[-1], part))
    return states[1:]


def whole_history(parts):
    joined = Frames.cat(parts)
    return attrs.evolve(joined.numbered(), written=len(joined))


def test_the_default_write_moves_the_history_only_now_and_then(keeps_all):
    parts = [random_frames(2, seed=seed) for seed in range(100)]
    states = written(keeps_all, parts)
    assert len({state.latents.data_ptr() for state in states}) <= 12
    for count in (1, 2, 3, 50, 100):
        assert alike(states[count - 1], whole_history(parts[:count]))


@pytest.mark.parametrize("batch", [1, 2])
def test_two_futures_of_one_state_do_not_overwrite_each_other(keeps_all, batch):
    parts = [Frames.cat([random_frames(2, seed=10 * i + item) for item in range(batch)], 0) for i in range(6)]
    state = written(keeps_all, parts[:4])[-1]
    futures = [keeps_all.write(state, part) for part in parts[4:]]
    for future, part in zip(futures, parts[4:]):
        assert alike(future, whole_history([*parts[:4], part]))


def test_a_later_write_disturbs_neither_a_pending_gradient_nor_inference_mode(keeps_all):
    state, weight = written(keeps_all, [random_frames(4)] * 2)[-1], torch.ones((), requires_grad=True)
    loss = (weight * state.latents).sum()
    keeps_all.write(state, random_frames(1))
    loss.backward()
    torch.testing.assert_close(weight.grad, state.latents.sum())

    with torch.inference_mode():
        state = written(keeps_all, [random_frames(4)] * 2)[-1]
    assert len(keeps_all.write(state, random_frames(1))) == 9


def test_spare_room_is_neither_counted_nor_saved(keeps_all, tmp_path):
    whole, parts = started(keeps_all, 40), started(keeps_all, 20)
    parts.observe(random_frames(20))
    assert size_in_bytes(parts.state) == size_in_bytes(whole.state)
    for name, rollout in (("whole", whole), ("parts", parts)):
        rollout.step(walk(2))
        rollout.save(tmp_path / name)
    sizes = [size_in_bytes(load_file(tmp_path / name)) for name in ("whole", "parts")]
    assert sizes[0] == sizes[1]


def test_recent_holds_its_window_alone_and_names_frames_in_the_whole_history():
    model = small_model("recent")
    slots, rollout = model.config.memory_frames, started(model, 50)
    assert rollout.state.latents.untyped_storage().nbytes() == random_frames(slots).latents.nbytes
    assert rollout.sources is None
    for seen in (50, 52):
        rollout.step(walk(2))
        assert rollout.sources.unique().tolist() == list(range(seen - slots, seen))


def test_a_state_of_every_frame_continues_under_a_bounded_memory():
    model = small_model("recent")
    bounded, released = started(model, 50), started(model, 50)
    released.state = model.ruler().after(walk(50)).frames(random_frames(50))
    for _ in range(2):
        assert torch.equal(released.step(walk(2)).latents, bounded.step(walk(2)).latents)
        assert torch.equal(released.sources, bounded.sources)


@pytest.mark.parametrize("chunk", [1, 4, 11])
def test_keeping_both_ends_does_not_depend_on_how_frames_arrive(keeps_all, chunk):
    frames, state = random_frames(11), None
    for start in range(0, 11, chunk):
        state = keeps_all.memory.keep_ends(state, frames.take(slice(start, start + chunk)), first=2, newest=3)
    assert state.source.tolist() == [[0, 1, 8, 9, 10]]
    assert torch.equal(state.latents, frames.latents[:, [0, 1, 8, 9, 10]])


def test_sources_are_worked_out_only_when_asked_and_from_the_state_that_was_read(keeps_all, monkeypatch):
    asked = []
    monkeypatch.setattr(keeps_all.memory, "sources", lambda state, target, tokens: asked.append(len(state)))
    rollout = started(keeps_all)
    rollout.step(walk(2))
    assert asked == []
    assert rollout.sources is None and asked == [6]


def test_a_replayed_chunk_continues_as_a_generated_one():
    model = small_model("sweep")
    generating, replaying = started(model), started(model)
    chunk = generating.step(walk(2))
    replaying.replay(Frames(chunk.latents, chunk.cameras, chunk.actions))
    assert torch.equal(replaying.step(walk(2, 1)).latents, generating.step(walk(2, 1)).latents)


@pytest.mark.parametrize("part", ["memory", "backbone"])
def test_a_learned_state_is_refused_by_other_weights(part, tmp_path):
    model = small_model("ssm")
    started(model).save(tmp_path / "rollout")
    with torch.no_grad():
        list(getattr(model, part).parameters())[-1].add_(0.1)
    with pytest.raises(MemopsError, match=f"other {part} weights"):
        Rollout.restore(model, tmp_path / "rollout")


def test_a_learned_state_goes_on_in_the_same_checkpoint_at_half_precision(tmp_path):
    model = small_model("ssm")
    rollout = started(model)
    rollout.save(tmp_path / "rollout")
    model.save_pretrained(tmp_path)
    assert alike(
        Rollout.restore(WorldModel.from_pretrained(tmp_path).bfloat16(), tmp_path / "rollout").state, rollout.state
    )


@pytest.mark.parametrize("name", ["gim", "recent"])
def test_plain_frames_go_on_under_other_weights(name, tmp_path):
    model = small_model(name)
    started(model).save(tmp_path / "rollout")
    other = WorldModel.initial(model.config, seed=1).eval()
    found = Rollout.restore(other, tmp_path / "rollout").step(walk(2))
    assert torch.equal(found.latents, started(other).step(walk(2)).latents)


def test_a_format_1_rollout_that_is_saved_again_still_continues_as_it_did(tmp_path):
    model, expected = (
        WorldModel.from_pretrained(DATA / "format-1/ssm"),
        load_file(DATA / "format-1/expected.safetensors"),
    )
    Rollout.restore(model, DATA / "format-1/ssm/rollout.safetensors").save(tmp_path / "rollout")
    found = Rollout.restore(model, tmp_path / "rollout").step(Cameras.from_c2w(expected["c2w"]))
    torch.testing.assert_close(found.latents, expected["ssm"], atol=1e-4, rtol=1e-4)


class Weighted(Codec):
    """Weights in each place that a codec might keep them."""

    latent_shape = (3, 16, 24)

    def __init__(self, config, **sizes):
        super().__init__(config, **sizes)
        self.mix, self.gain, self.stages = nn.Linear(3, 3), torch.randn(3), [nn.Linear(3, 3)]
        self.mean = self.late = None

    def fit(self, videos):
        self.mean = torch.randn(3)

    def encode(self, frames):
        self.late = self.late or nn.Linear(3, 3)
        for frame in frames:
            yield self.late(self.stages[0](self.mix(frame[:16, :24] * self.gain - self.mean))).permute(2, 0, 1)

    def decode(self, latents):
        return iter(latents)


class Plugin:
    @staticmethod
    @memops.hookimpl
    def memops_codecs():
        return {"weighted": Weighted}


@pytest.fixture
def coded(keeps_all):
    registry().add("test", lambda: Plugin)
    model = WorldModel.initial(attrs.evolve(keeps_all.config, codec=Choice("weighted"), preset="mine"))
    model.codec.fit([])
    return model


def test_a_checkpoint_holds_its_codecs_weights_and_its_preset(coded, tmp_path):
    frame = torch.randint(256, (*coded.config.size, 3), dtype=torch.uint8)
    wanted = next(coded.codec.encode([frame]))
    coded.save_pretrained(tmp_path)
    loaded = WorldModel.from_pretrained(tmp_path)
    assert torch.equal(next(loaded.codec.encode([frame])), wanted)
    assert loaded.config.preset == "mine"


def test_a_lost_codec_file_is_an_error_and_a_stale_one_is_removed(coded, keeps_all, tmp_path):
    coded.save_pretrained(tmp_path)
    (tmp_path / "codec.safetensors").unlink()
    with pytest.raises(MemopsError, match=r"codec\.safetensors: no such file"):
        WorldModel.from_pretrained(tmp_path)
    coded.save_pretrained(tmp_path)
    keeps_all.save_pretrained(tmp_path)
    assert WorldModel.from_pretrained(tmp_path).config == keeps_all.config


def test_latents_do_not_go_on_under_another_codec(coded, tmp_path):
    started(coded).save(tmp_path / "rollout")
    coded.codec.fit([])
    with pytest.raises(MemopsError, match="other codec weights"):
        Rollout.restore(coded, tmp_path / "rollout")


@pytest.mark.parametrize("part", ["memory", "backbone", "codec"])
def test_a_plugins_checkpoint_says_to_load_the_plugin(part, tmp_path):
    model = small_model("recent")
    model.config = attrs.evolve(model.config, **{part: Choice("mine")})
    model.save_pretrained(tmp_path)
    with pytest.raises(MemopsError, match=f"its {part} 'mine' .* Load the plugin"):
        WorldModel.from_pretrained(tmp_path)
