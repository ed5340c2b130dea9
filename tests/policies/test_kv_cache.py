"""The cache: what attention gets from it, what it copies and holds, and how it refuses misuse."""

import math
import runpy
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT
from torch.utils._python_dispatch import TorchDispatchMode

import memops
from memops import CachePolicy, KVCache, MemopsError, create_policy
from memops.files import storage
from memops.files.state import flatten, unflatten
from memops.kv.trial import GRID, HEAD_WIDTH, HEADS, LAYERS, TOKENS, Trial
from memops.nn.attention import rotary, rotate

LATENT_BYTES = LAYERS * 2 * TOKENS * HEADS * HEAD_WIDTH * 4


class SmallKeys(CachePolicy):
    """It keeps other tokens in each head."""

    sink = recent = 1

    def score(self, tokens):
        return -tokens.keys.norm(dim=-1)


class SmallKeysMoved(SmallKeys):
    renumber = True


class Shuffler(CachePolicy):
    """It picks latents and their times at random, and some latents twice."""

    archive = 5

    def choose(self, past):
        generator = past.generator()
        count = int(torch.randint(self.budget + 1, [], generator=generator))
        return past.latents[torch.randint(len(past), [count], generator=generator)]

    def place(self, past, chosen):
        own = past.start % 4 and len(set(chosen)) == len(chosen)
        return chosen if own else range(past.start - len(chosen), past.start)


class ShufflerOnDevice(Shuffler):
    archive_on_host = False


OWN = {cls.__name__: cls for cls in (SmallKeys, SmallKeysMoved, Shuffler, ShufflerOnDevice)}
EVERY = [*memops.list_policies(), *OWN]


def policy_of(name, budget=5):
    if name in OWN:
        return OWN[name](budget=budget)
    return create_policy(name, budget=budget, **{"archive": 6} if name in ("camera", "worldkv", "memory") else {})


def rotated(raw, times, cells):
    """Raw keys [N, heads, d], rotated afresh to times and cells [N, heads]."""
    positions = torch.stack([times, cells // GRID[1], cells % GRID[1]], -1)
    return rotate(raw, rotary(positions, HEAD_WIDTH)[:, :, 0])


def looked_up(archive, held):
    """The raw keys and values [N, heads, d] that `held` names, from `archive` [2, all tokens, heads, d]."""
    ids = (held.latents * TOKENS + held.cells).expand(-1, HEADS)
    return archive[:, ids, torch.arange(HEADS)]


@pytest.mark.parametrize("name", EVERY)
def test_attention_is_over_the_named_tokens_rotated_afresh_and_within_the_budget(name):
    trial = Trial(cache := KVCache(policy := policy_of(name)))
    archive = torch.zeros(LAYERS, 2, 80 * TOKENS, HEADS, HEAD_WIDTH)
    for step, latents in enumerate([1, 3, 3, 2, 1, 3] * 4):
        start = cache.change_caption() if step in (1, 14) else cache.start
        trial.begin(latents)
        archive[:, :, start * TOKENS : (start + latents) * TOKENS] = trial.raw(start, latents)[0, :, 1:]
        for layer, (q, k, v) in enumerate(trial.inputs(latents)):
            cache.attend(layer, q, k + 1, v - 1)  # a noisy pass, which the next overwrites
            keys, values = k[0], v[0]
            for held in cache.read(layer):
                assert len(held.keys) <= policy.budget * TOKENS or name == "full"
                raw_keys, raw_values = looked_up(archive[layer], held)
                fresh = rotated(raw_keys, held.times.expand(-1, HEADS), held.cells.expand(-1, HEADS))
                keys, values = torch.cat([fresh, keys]), torch.cat([raw_values, values])
            weights = F.softmax(torch.einsum("qhd,nhd->qhn", q[0], keys) / math.sqrt(HEAD_WIDTH), -1)
            wanted = torch.einsum("qhn,nhd->qhd", weights, values)
            torch.testing.assert_close(cache.attend(layer, q, k, v)[0], wanted, atol=1e-5, rtol=1e-5)
        tokens = [len(held.keys) for held in cache.read(0)] or [0]
        trial.commit(latents)
        assert [video.tokens for video in cache.usage()] == tokens


@pytest.mark.parametrize(
    "name", ["rolling-sink", "loci", "deep-forcing", "SmallKeysMoved", "Shuffler", "ShufflerOnDevice"]
)
def test_a_host_that_rotates_as_it_reads_gets_its_own_keys_and_the_same_attention(name):
    by_cache, by_host = Trial(KVCache(policy_of(name))), Trial(cache := KVCache(policy_of(name), shift=None))
    for _ in range(14):
        wanted, raw = by_cache.block(2), by_host.raw(cache.start, 2)
        by_host.begin(2)
        for layer, (q, keys, values) in enumerate(by_host.inputs(2)):
            for held in cache.read(layer):
                past = rotated(held.keys, held.times.expand(-1, HEADS), held.cells.expand(-1, HEADS))
                keys, values = torch.cat([past[None], keys], 1), torch.cat([held.values[None], values], 1)
            torch.testing.assert_close(cache.attention(q, keys, values), wanted[:, layer], atol=1e-5, rtol=1e-5)
            cache.write(layer, raw[:, layer, 1], raw[:, layer, 2], queries=q, seen_keys=keys)
        by_host.commit(2)


def test_each_head_keeps_its_own_best_tokens_beside_the_sink_and_the_newest():
    trial = Trial(cache := KVCache(policy_of("SmallKeys", budget=4)))
    trial.run(10, latents=1)
    trial.begin(1)
    norms = torch.cat([trial.raw(start, 1)[0, 0, 1] for start in range(10)]).norm(dim=-1)
    (held,) = cache.read(0)
    kept = [set(ids.tolist()) for ids in (held.latents * TOKENS + held.cells).T]
    for head in range(HEADS):
        smallest = TOKENS + norms[TOKENS:-TOKENS, head].argsort()[: 2 * TOKENS]
        assert kept[head] == {*range(TOKENS), *smallest.tolist(), *range(9 * TOKENS, 10 * TOKENS)}
    assert kept[0] != kept[1]


@pytest.mark.parametrize("name", ["sink", "camera", "loci", "deep-forcing"])
def test_a_cache_saved_to_a_file_continues_exactly(name, tmp_path):
    trial, resumed = (Trial(KVCache(policy_of(name)), (0, 1)) for _ in range(2))
    with torch.inference_mode():
        trial.run(9)
    tensors, outline = flatten(trial.cache.state())
    storage.save_tensors(tmp_path / "cache.safetensors", tensors, {"outline": outline})
    tensors, saved = storage.read_tensors(tmp_path / "cache.safetensors")
    resumed.cache.load_state(unflatten(tensors, saved["outline"]))
    assert resumed.cache.attended() == trial.cache.attended()
    assert torch.equal(resumed.run(6), trial.run(6))
    assert (resumed.cache.device_bytes, resumed.cache.host_bytes) == (trial.cache.device_bytes, trial.cache.host_bytes)


@pytest.mark.parametrize("name", ["camera", "loci", "deep-forcing"])
def test_a_fork_shares_nothing_with_its_origin(name):
    trial, fork, untouched = (Trial(KVCache(policy_of(name))) for _ in range(3))
    trial.run(8), untouched.run(8)
    fork.cache.load_state(trial.cache.state())
    fork.videos = (7,)
    fork.run(5)
    assert torch.equal(trial.run(4), untouched.run(4))


def test_a_saved_cache_of_another_policy_is_refused():
    with pytest.raises(MemopsError, match="saved cache is of Sink with a budget of 5, and this one of Window"):
        KVCache(policy_of("window")).load_state(KVCache(policy_of("sink")).state())


def test_a_new_caption_forgets_the_recent_latents_and_leaves_the_sinks_keys():
    trial = Trial(cache := KVCache(create_policy("sink", budget=9, sink=3)))
    trial.run(10, latents=3)
    assert cache.change_caption() == 21
    trial.begin(3)
    (held,) = cache.read(1)
    assert cache.attended() == [[0, 1, 2]]
    assert torch.equal(held.keys, Trial(KVCache(cache.policy)).inputs(3)[1][1][0])


@pytest.mark.parametrize("name", ["sink", "deep-forcing"])
def test_renumbered_keys_do_not_drift_in_bfloat16(name):
    policy = create_policy(name, budget=3, sink=1, **{"renumber": True} if name == "sink" else {})
    trial = Trial(cache := KVCache(policy), dtype=torch.bfloat16)
    trial.run(150, latents=1)
    trial.begin(1)
    (held,) = cache.read(0)
    sink = held.latents[:, 0] == 0
    assert held.times[sink].unique().tolist() == [147]
    raw = trial.raw(0, 1)[0, 0, 1][held.cells[sink, 0]]
    wanted = rotated(raw, held.times[sink].expand(-1, HEADS), held.cells[sink].expand(-1, HEADS))
    assert (held.keys[sink] - wanted).norm() / wanted.norm() < 2**-8


def reachable_bytes(thing, seen):
    """The bytes of all floating-point keys and values that an object refers to, by walking it."""
    if isinstance(thing, torch.Tensor):
        if thing.shape[-2:] == (HEADS, HEAD_WIDTH):
            seen[thing.untyped_storage().data_ptr()] = thing.untyped_storage().nbytes()
    elif isinstance(thing, dict | list | tuple):
        for part in thing.values() if isinstance(thing, dict) else thing:
            reachable_bytes(part, seen)
    elif type(thing).__module__.startswith("memops.kv"):
        reachable_bytes([getattr(thing, name, None) for name in getattr(thing, "__slots__", None) or vars(thing)], seen)
    return sum(seen.values())


@pytest.mark.parametrize("name", EVERY)
def test_what_is_held_is_reported_and_was_foretold(name):
    trial = Trial(cache := KVCache(policy := policy_of(name), length=60))
    on_device, on_host = policy.latents_held(60, 2)
    labels = 0.25  # tokens' names and cameras are a large share of such tiny latents
    for _ in range(30):
        trial.block(2)
        held = reachable_bytes(cache, {})
        assert held <= cache.device_bytes + cache.host_bytes <= (1 + labels) * held
        assert held <= (on_device + on_host) * LATENT_BYTES
        assert cache.device_bytes <= (1 + labels) * on_device * LATENT_BYTES
    if name in ("window", "sink", "full"):
        assert (cache.device_bytes, cache.host_bytes) == ((60 if name == "full" else 7) * LATENT_BYTES, 0)
    if name == "camera":
        assert cache.device_bytes == 7 * LATENT_BYTES and cache.host_bytes > 6 * LATENT_BYTES


class Traffic(TorchDispatchMode):
    """Counts the bytes of keys and values that operations write."""

    def __init__(self):
        super().__init__()
        self.written = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        if not operation.is_view and isinstance(result, torch.Tensor) and result.shape[-2:] == (HEADS, HEAD_WIDTH):
            self.written += (args[3] if operation is torch.ops.aten.scatter_.src else result).nbytes
        return result


@pytest.mark.parametrize("name", ["full", "window", "sink", "uniform", "SmallKeys"])
def test_a_block_copies_a_few_blocks_however_large_the_cache(name):
    trial = Trial(cache := KVCache(policy_of(name, budget=60), length=80, attention=lambda q, k, v: q))
    trial.run(35)
    inputs = trial.inputs(2)
    with Traffic() as traffic:
        cache.begin(2)
        for layer, qkv in enumerate(inputs):
            cache.attend(layer, *qkv)
        cache.commit()
    assert 2 * LATENT_BYTES <= traffic.written <= 3 * 2 * LATENT_BYTES


@pytest.mark.parametrize("name", [name for name in memops.list_policies() if name != "memory"])
def test_no_value_is_read_from_the_device(name):
    """Reading one would raise on the meta device."""
    assert Trial(KVCache(policy_of(name)), device="meta").run(6).is_meta


def test_a_compiled_layer_is_compiled_once_however_the_past_grows():
    graphs = []
    cache, plain = KVCache(create_policy("full")), KVCache(create_policy("full"))
    layer = torch.compile(
        lambda x: cache.attend(0, x, 2 * x, x) + 1, backend=lambda graph, _: graphs.append(1) or graph
    )
    counts = []
    for x in torch.randn(5, 1, 6, 2, 4):
        cache.begin(1), plain.begin(1)
        assert torch.equal(layer(x), plain.attend(0, x, 2 * x, x) + 1)
        cache.commit(), plain.commit()
        counts.append(len(graphs))
    assert counts[0] == counts[-1] > 0


def test_misuse_is_named():
    cache, x = KVCache(create_policy("window")), torch.zeros(1, 6, 2, 4)
    with pytest.raises(MemopsError, match="begin before attend"):
        cache.attend(0, x, x, x)
    cache.begin(2)
    with pytest.raises(MemopsError, match="Call commit"):
        cache.begin(2)
    with pytest.raises(MemopsError, match="between blocks"):
        cache.state()
    with pytest.raises(MemopsError, match="2 whole latents"):
        cache.attend(0, x[:, :5], x[:, :5], x[:, :5])
    cache.attend(1, x, x, x)
    with pytest.raises(MemopsError, match="layer 0 wrote nothing"):
        cache.commit()
    cache.attend(0, x, x, x)
    cache.commit()
    cache.begin(1)
    with pytest.raises(MemopsError, match="Another batch or resolution needs a new KVCache"):
        cache.attend(0, x, x, x)
    with pytest.raises(MemopsError, match="takes a policy"):
        KVCache("window")
    for name, need in (("camera", "needs cameras"), ("memflow", "needs a caption")):
        with pytest.raises(MemopsError, match=need):
            KVCache(create_policy(name)).begin(3)


class TestInLlama:
    """The example, against what transformers computes by itself."""

    @pytest.fixture
    def example(self):
        if not hasattr(pytest.importorskip("transformers"), "AttentionInterface"):
            pytest.skip("this version of transformers takes no attention functions")
        return SimpleNamespace(**runpy.run_path(ROOT / "examples/kv_cache.py"))

    def test_it_costs_under_ten_lines(self, example, capsys):
        lines = (ROOT / "examples/kv_cache.py").read_text(encoding="utf-8").splitlines()
        assert 0 < sum(line.endswith("# memops") for line in lines) < 10
        example.main()
        assert "window: 29 kB; the last frame attended to [33, 34, 35, 36, 37, 38]" in capsys.readouterr().out

    @pytest.mark.parametrize("name", ["full", "sink"])
    def test_it_equals_one_masked_pass(self, example, name):
        video, order = torch.randint(64, (2, 12 * 8)), torch.arange(12 * 8)
        visible, frame = order[:, None] >= order, order // 8
        if name == "sink":
            visible &= (frame < 1) | (frame[:, None] - frame <= 2)
        mask = torch.zeros(2, 1, *visible.shape).masked_fill(~visible, -torch.inf)
        wanted = example.small_llama()(video, attention_mask=mask).last_hidden_state
        outputs, _ = example.run(example.small_llama(), video, create_policy(name, budget=3))
        torch.testing.assert_close(outputs, wanted, atol=1e-4, rtol=0)

    def test_renumbering_equals_a_video_with_the_gap_cut_out(self, example):
        video, model = torch.randint(64, (1, 12 * 8)), example.small_llama()
        del model.layers[1]  # so that a frame's keys depend on nothing before it
        wanted = model(torch.cat([video[:, :8], video[:, -3 * 8 :]], 1), use_cache=False).last_hidden_state
        outputs, _ = example.run(model, video, create_policy("sink", budget=3, renumber=True))
        torch.testing.assert_close(outputs[:, -8:], wanted[:, -8:], atol=1e-4, rtol=0)
