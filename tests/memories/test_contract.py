"""A memory cannot change what is scored, and `check_operator` names what it must fix."""

import attrs
import pytest
import torch
from helpers import random_frames, small_model, walk
from torch import nn

import memops
from memops import Frames, MemopsError, MemoryOperator, Objective, Rollout, Tokens, WorldModel
from memops.registry import registry
from memops.testing import check_operator


class Newest(MemoryOperator):
    def read(self, state, target, embed, generator):
        return self.spoil(self.select(state, [-1], embed), state)

    def spoil(self, tokens, state):
        return tokens


def memory_with(**members):
    return type("Mine", (Newest,), members)


def register(kind, name, cls):
    hook = staticmethod(memops.hookimpl(lambda: {name: cls}))
    assert not registry().add("test", lambda: type("Plugin", (), {f"memops_{kind}s": hook}))


def model_with(name="mine", **members):
    register("operator", name, memory_with(**members))
    return small_model(name)


def before(method, act):
    """Members whose `method` first does `act(memory, *arguments)`."""

    def changed(self, *arguments):
        act(self, *arguments)
        return getattr(Newest, method)(self, *arguments)

    return {method: changed}


def built_with(make):
    def __init__(self, config, **sizes):
        Newest.__init__(self, config, **sizes)
        make(self)

    return {"__init__": __init__}


def first_weight(embed):
    return next(embed.parameters())


def scaled(self, tokens, state):
    return attrs.evolve(tokens, values=tokens.values * self.scale)


INPUT_EDITS = {
    "write changed its `frames`": before("write", lambda m, state, frames, e: frames.latents.clamp_(-1, 1)),
    "write changed its `frames` in": before("write", lambda m, state, frames, e: frames.cameras.c2w.zero_()),
    "read changed its `target`": before("read", lambda m, state, target, e, g: target.c2w[..., :3, 3].add_(5)),
    "sources changed its `tokens`": before("sources", lambda m, state, target, tokens: tokens.values.zero_()),
}
BACKBONE_EDITS = {
    "setup changed the backbone": before("setup", lambda m, e: first_weight(e).data.mul_(2)),
    "setup changed the backbone.": before("setup", lambda m, e: e.requires_grad_(False)),
    "write changed the backbone": before("write", lambda m, s, f, e: first_weight(e).detach().add_(1)),
    "read changed the backbone": before("read", lambda m, s, t, e, g: e.register_forward_hook(lambda *_: None)),
}
LOST_BY_A_CHECKPOINT = {
    "scale": {"scale": 1, "spoil": scaled} | before("setup", lambda m, e: setattr(m, "scale", 20)),
    "layer": before("setup", lambda m, e: setattr(m, "layer", nn.Linear(2, 2))),
    "basis": built_with(lambda m: setattr(m, "basis", torch.randn(3))),
    "table": built_with(lambda m: m.register_buffer("table", torch.zeros(3), persistent=False))
    | before("setup", lambda m, e: m.table.add_(1)),
    "drop.p": built_with(lambda m: setattr(m, "drop", nn.Dropout(0.1)))
    | before("setup", lambda m, e: setattr(m.drop, "p", 0.5)),
}


def weight_only_for(loss):
    """Members with a parameter that only the memory's own loss uses."""
    members = built_with(lambda m: setattr(m, "gain", nn.Parameter(torch.ones(()))))
    return members | {"losses": lambda m, state, history, embed: loss(m.gain, history.latents)}


def float32_only(self, tokens, state):
    torch.zeros(tokens.values.shape).lerp_(tokens.values, 0.5)
    return tokens


def bank_of(rebuild):
    """Members whose bank is pruned to 8 frames, and then passes through `rebuild`."""

    def write(self, state, frames, embed):
        bank = frames if state is None else Frames.cat([state, frames])
        return rebuild(bank.take(memops.prune(bank.cameras, 8, "uniform")))

    return {"write": write}


def after_a_summary(join):
    def spoil(self, tokens, state):
        return join([Tokens(tokens.values.mean(1, keepdim=True), tokens.positions[:, :1]), tokens])

    return {"spoil": spoil}


def joined_by_hand(parts):
    return Tokens(torch.cat([part.values for part in parts], 1), torch.cat([part.positions for part in parts], 1))


FAULTS = {
    "calls frame 299 of the history 7": bank_of(lambda bank: Frames(bank.latents, bank.cameras)),
    "sources leaves out": bank_of(lambda bank: bank) | {"sources": lambda m, s, t, k: torch.tensor([[len(s) - 1]])},
    "lost their cameras": after_a_summary(joined_by_hand),
    "over the budget": {"spoil": lambda m, t, s: Tokens.cat([t] * 5)},
    "not memops.Tokens": {"spoil": lambda m, t, s: t.values},
    "Draw only from `generator`": {"spoil": lambda m, t, s: Tokens(t.values + torch.rand(1), t.positions)},
    "depend on its batch": {"spoil": lambda m, t, s: Tokens(t.values - t.values.mean(0), t.positions)},
    "tokens have no gradient": {"spoil": lambda m, t, s: Tokens(t.values.detach(), t.positions)},
    "with 1 frames": {"spoil": lambda m, t, s: Tokens(t.values + s.latents[:, 3, 0, :1, :1], t.positions)},
    "read changed its `state` in place": {"spoil": lambda m, t, s: (s.latents.add_(1), t)[1]},
    "losses changed its `history`": before("losses", lambda m, state, history, e: history.latents.zero_()),
    "bfloat16 autocast": {"spoil": float32_only},
    "sources must return": {"sources": lambda m, state, target, tokens: tokens.source + 1},
    "'own' must be a scalar": weight_only_for(lambda gain, latents: {"own": gain * latents}),
    "'own' has no gradient": weight_only_for(lambda gain, latents: {"own": latents.mean()}),
    "1 frames, the loss 'own' is NaN": weight_only_for(lambda gain, latents: {"own": gain * latents[:, 1:].mean()}),
    "'flow' cannot name": weight_only_for(lambda gain, latents: {"flow": gain}),
    "gain gets no finite gradient": weight_only_for(lambda gain, latents: {}),
    "unknown objective 'geometri'": {"objectives": ("geometri",)},
    **INPUT_EDITS,
    **BACKBONE_EDITS,
    **{f"would lose `{name}`": members for name, members in LOST_BY_A_CHECKPOINT.items()},
}


@pytest.mark.parametrize("advice", FAULTS)
def test_the_contract_says_what_to_fix(advice):
    with pytest.raises(AssertionError, match=advice):
        check_operator(memory_with(**FAULTS[advice]))


@pytest.mark.filterwarnings("ignore:.*one long write")
def test_a_pruned_bank_and_a_joined_summary_keep_the_contract():
    check_operator(memory_with(**bank_of(lambda bank: bank), **after_a_summary(Tokens.cat)))


@pytest.mark.filterwarnings("error")
def test_a_parameter_may_serve_only_the_memorys_own_loss():
    assert check_operator(memory_with(**weight_only_for(lambda gain, x: {"own": gain * x.mean()}))) is None


def test_the_check_runs_objectives_and_gives_a_teacher_only_to_those_that_need_one():
    given = []

    class Quiet(Objective):
        needs_teacher = False

        def forward(self, evidence):
            given.append(evidence.features)
            return evidence.memory.values.square().mean()

    register("objective", "quiet", Quiet)
    check_operator(memory_with(objectives=("quiet", "geometry", "geometry-forcing")))
    assert given and all(features is None for features in given)


@pytest.mark.parametrize("needs_depth", [False, True])
def test_depth_goes_only_to_a_memory_that_needs_it_and_only_with_observed_frames(needs_depth):
    seen = set()
    note = before("write", lambda m, s, frames, e: seen.add((bool(frames.observed.all()), frames.depth is not None)))
    check_operator(memory_with(needs_depth=needs_depth, **note))
    assert seen == {(True, needs_depth), (False, False)}

    seen.clear()
    rollout = Rollout(model_with(needs_depth=needs_depth, **note))
    rollout.observe(attrs.evolve(random_frames(2), depth=torch.ones(1, 2, 16, 24)))
    rollout.step(walk(1))
    assert seen == {(True, needs_depth), (False, False)}


@pytest.mark.parametrize(("metres", "fault"), [(None, "needs depth"), (torch.nan, "finite"), (-1.0, "negative")])
def test_a_memory_that_needs_depth_refuses_frames_without_sound_depth(metres, fault):
    depth = None if metres is None else torch.full((1, 2, 16, 24), metres)
    with pytest.raises(MemopsError, match=fault):
        Rollout(model_with(needs_depth=True)).observe(attrs.evolve(random_frames(2), depth=depth))


def test_the_check_says_when_long_and_short_writes_differ():
    def write(self, state, frames, embed):
        return attrs.evolve(frames, latents=frames.latents - frames.latents.mean(1, keepdim=True))

    with pytest.warns(UserWarning, match="one long write and many short ones"):
        check_operator(memory_with(write=write))


def test_edits_of_frames_and_targets_reach_nothing_outside_the_memory():
    def write(self, state, frames, embed):
        state = Newest.write(self, state, frames.clone(), embed)
        for tensor in (frames.latents, frames.cameras.c2w, frames.observed):
            tensor.zero_()
        return state

    def scored(model):
        rollout, context, target = Rollout(model), random_frames(3), walk(2, 1)
        rollout.observe(context)
        chunks = [rollout.step(target) for _ in range(2)]
        assert rollout.sources is not None
        return context.latents, context.cameras.c2w, target.c2w, Frames.cat(chunks).latents, rollout.tokens.values

    edits = INPUT_EDITS["read changed its `target`"] | INPUT_EDITS["sources changed its `tokens`"] | {"write": write}
    assert all(map(torch.equal, scored(model_with("editing", **edits)), scored(model_with())))


@pytest.mark.parametrize("fault", BACKBONE_EDITS)
def test_a_memory_that_changes_the_backbone_gets_an_error(fault):
    with pytest.raises(MemopsError, match=fault):
        rollout = Rollout(model_with(**BACKBONE_EDITS[fault]))
        rollout.observe(random_frames(2))
        rollout.step(walk(1))


@pytest.mark.parametrize("name", LOST_BY_A_CHECKPOINT)
def test_what_a_checkpoint_would_lose_is_refused_before_training(name):
    with pytest.raises(MemopsError, match=f"memory 'mine'.*would lose `{name}`"):
        model_with(**LOST_BY_A_CHECKPOINT[name])


def test_a_buffer_that_setup_fills_from_the_backbones_weights_is_saved(tmp_path):
    buffer = built_with(lambda m: m.register_buffer("scale", torch.ones(())))
    model = model_with(spoil=scaled, **buffer, **before("setup", lambda m, e: m.scale.copy_(first_weight(e).std())))
    model.save_pretrained(tmp_path)
    assert WorldModel.from_pretrained(tmp_path).memory.scale == next(model.backbone.parameters()).std()


def test_a_subclass_may_hand_its_base_frames_of_its_own_making():
    def write(self, state, frames, embed):
        return Newest.write(self, state, attrs.evolve(frames, latents=frames.latents[..., ::2, ::2]), embed)

    assert model_with(write=write).write(None, random_frames(2)).latents.shape == (1, 2, 3, 8, 12)
