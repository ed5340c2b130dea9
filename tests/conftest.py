import gc
import os
import weakref

# Most tests compare results to the bit, or start several processes, and so mean the CPU on any machine.
if not os.environ.get("MEMOPS_REAL_GPU"):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

import lean
import pytest
import torch
import warm
from helpers import ROOT, SHORT, mind
from threadpoolctl import threadpool_limits

from benchmarks.report.charts import drawing
from benchmarks.support.messages import log
from benchmarks.training import heap
from memops.nn.learner import Learner
from memops.registry import registry

torch.set_num_threads(1)
threadpool_limits(1)
heap.tune()
warm.collect_garbage_seldom()


def pytest_collection_modifyitems(items):
    """This folder's own files have the longest tests. Run them first, so that no worker ends on one alone."""
    items.sort(key=lambda item: item.path.parent != ROOT / "tests")


def pytest_collection_finish():
    """What has been imported by now is never freed, and each collection of garbage would go through it all."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Recordings stay out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MEMOPS_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def lean_runs():
    with lean.without_extras(), lean.without_waste():
        yield


@pytest.fixture
def with_charts():
    with lean.with_extras("charts"):
        yield


@pytest.fixture
def with_previews():
    with lean.with_extras("previews"):
        yield


@pytest.fixture
def with_timing():
    with lean.with_extras("timing"):
        yield


@pytest.fixture
def with_controls():
    with lean.with_extras("controls"):
        yield


@pytest.fixture(autouse=True)
def fresh_registry():
    yield
    registry.cache_clear()


@pytest.fixture(autouse=True)
def usual_messages():
    """The manual's samples, among others, silence the logger."""
    level = log.level
    yield
    log.setLevel(level)


@pytest.fixture(autouse=True)
def no_pdfs(monkeypatch):
    """A PDF doubles a chart's time. The tests of figures override this."""
    monkeypatch.delitem(drawing.FORMATS, "pdf")


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    """The built-in world in MIND's layout: 14 frames a clip, with the mark at 10. Copy it before changing it."""
    root = tmp_path_factory.mktemp("exported") / "data"
    assert mind("export", "--out", root, *SHORT) == 0
    return root


@pytest.fixture(scope="session")
def pipeline(tmp_path_factory):
    """A tiny random Wan2.1 pipeline, saved by diffusers in the hub's layout."""
    from diffusers import AutoencoderKLWan, UniPCMultistepScheduler, WanPipeline, WanTransformer3DModel
    from tokenizers import Tokenizer, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast, UMT5Config, UMT5EncoderModel

    torch.manual_seed(0)
    pieces = ["<pad>", "</s>", "<unk>", "▁", *"abcdefghijklmnopqrstuvwxyzAUE."]
    unigram = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=2))
    unigram.pre_tokenizer = pre_tokenizers.Metaspace()
    unigram.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    folder = tmp_path_factory.mktemp("wan")
    WanPipeline(
        tokenizer=PreTrainedTokenizerFast(tokenizer_object=unigram, pad_token="<pad>", eos_token="</s>"),
        text_encoder=UMT5EncoderModel(
            UMT5Config(vocab_size=40, d_model=32, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
        ),
        vae=AutoencoderKLWan(base_dim=4, dim_mult=[1, 1, 1, 1], num_res_blocks=1),
        scheduler=UniPCMultistepScheduler(),
        transformer=WanTransformer3DModel(
            num_attention_heads=2, attention_head_dim=12, text_dim=32, freq_dim=16, ffn_dim=32, num_layers=2
        ),
    ).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def tiny_vggt(tmp_path_factory):
    from random_weights import vggt_shapes
    from safetensors.torch import save_file

    folder = tmp_path_factory.mktemp("vggt")
    weights = {name: 0.1 * torch.randn(shape) for name, shape in vggt_shapes(64, 1).items()}
    save_file(weights | {"aggregator.camera_token": torch.zeros(1)}, folder / "model.safetensors")
    return {"model": str(folder), "width": 64, "layers": 1, "columns": 4}


@pytest.fixture
def probe():
    """The module of the memory `probe`, which `--plugin probe` loads."""
    import probe

    yield probe
    probe.in_training.clear()
    probe.in_rollouts.clear()


@pytest.fixture
def trainings():
    """The memories that took a training step, in order."""
    names, seen = [], weakref.WeakSet()

    def count(module, _):
        if isinstance(module, Learner) and module not in seen:
            seen.add(module)
            names.append(module.model.config.memory.name)

    with torch.nn.modules.module.register_module_forward_pre_hook(count):
        yield names
