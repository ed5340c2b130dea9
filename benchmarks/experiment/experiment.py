"""One row's way from clips to scores. Each stage looks for its own finished work first."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import attrs
from torch import Tensor

from memops import Teacher, WorldModel, seeds
from memops.config import Choice, unstructure
from memops.learner import Learner
from memops.model import ModelConfig
from memops.registry import create, registry
from memops.storage import read_json, write_json

from ..datasets import layout
from ..datasets.clip import Clip, latent_count
from ..evaluation import generation, views
from ..evaluation.controls import CONTROLS
from ..evaluation.scoring import Scorer
from ..training.cache import Cache, plugin_source
from ..training.cluster import Cluster, inference, whole
from ..training.loop import train
from ..training.samples import Encoded, Samples
from . import results, teaching, workspace
from .faults import Faults
from .models import starting_model
from .progress import bar, track
from .request import Request
from .rows import Row


class Experiment:
    def __init__(self, request: Request, cluster: Cluster) -> None:
        self.request, self.cluster = request, cluster
        self.settings, self.data, self.out = request.settings, request.data, request.out
        model = self.settings.model
        self.codec = create("codec", model.codec.name, model.codec.config, size=model.size, base=model.base)
        self.codec.device = cluster.device
        self.cache = Cache(request.cache, self.codec)
        self.scorer = Scorer(self.settings, request.cache / "scores", cluster.device)
        self.train_clips = [c for c in self.data.train if latent_count(len(c), self.codec.stride) > model.chunk]

    @functools.cached_property
    def teacher(self) -> Teacher | None:
        return teaching.build(self.request.teacher, self.settings) if self.request.teacher else None

    def config(self, memory: Choice) -> ModelConfig:
        return self.settings.with_memory(memory, self.data.perspective)

    def _count(self, test: str, clip: Clip) -> int:
        future = len(clip) - clip.mark
        return future if test == layout.MIRROR else self.settings.score.frames(future)

    def fill_caches(self) -> None:
        """Everything that rows share, split among the processes by clip."""
        with self.cluster.together():
            faults = Faults()
            for clip in track(self.cluster.share(self.train_clips), "encoding training clips"):
                with faults.caught():
                    self.cache.latents(clip, len(clip))
                    if self.teacher is not None:
                        self.cache.features(clip, self.teacher)
            tests = [clip for test in layout.TESTS for clip in self.data.tests.get(test, ())]
            for clip in track(self.cluster.share(tests), "encoding and measuring test clips"):
                with faults.caught():
                    self.cache.latents(clip, clip.mark)
                    self.scorer.motion.floor(clip)
            faults.check()
        vars(self).pop("teacher", None)  # its weights are not needed again

    def _learner(self, row: Row) -> Learner:
        assert row.memory
        model, objectives = starting_model(self.config(row.memory), row.seed, self.request.checkpoint), {}
        for choice in row.objectives if self.teacher is not None else ():
            assert self.teacher is not None
            shape = {"width": model.backbone.width, "grid": self.teacher.grid, "channels": self.teacher.width}
            with seeds.seeded(row.seed, choice.name):
                objectives[choice.name] = create("objective", choice.name, choice.config, **shape)
        return Learner(model, objectives)

    def _train(self, row: Row) -> None:
        folder, config = row.folder(self.out), self.settings.train
        if not config.steps and self.request.checkpoint:
            return
        if not (folder / "checkpoint/config.json").exists():
            with self.cluster.together():
                learner = self._learner(row)
                texts = self.cache.texts(self.train_clips, learner.model.backbone)
            clips = [
                Encoded(
                    clip,
                    self.cache.latent_array(clip, len(clip)),
                    self.cache.feature_array(clip, self.teacher) if self.teacher and row.objectives else None,
                    texts[i] if texts else None,
                )
                for i, clip in enumerate(self.train_clips)
            ]
            samples = Samples(clips, config, self.settings.model.chunk, self.codec.stride, row.seed)
            with bar(f"{row.name}, seed {row.seed}: training", config.steps) as report:
                record = train(learner, samples, self.cluster, folder / "snapshot.safetensors", report)
            model = learner.model
            if self.cluster.size > 1 and config.parallel == "fsdp":
                weights = {name: whole(tensor) for name, tensor in model.state_dict().items()}
                (model := self._learner(row).model).load_state_dict(weights)
            with self.cluster.together():
                if self.cluster.is_main:
                    write_json(folder / "training.json", record)
                    model.save_pretrained(folder / "checkpoint")
        (folder / "snapshot.safetensors").unlink(missing_ok=True)

    def _model(self, row: Row) -> WorldModel:
        """Rollouts always come from the saved weights, so that a resumed run makes the same ones."""
        assert row.memory
        folder = attrs.evolve(row, swapped=False).folder(self.out) / "checkpoint"
        if not folder.exists():
            return starting_model(self.config(row.memory), row.seed, self.request.checkpoint)
        return WorldModel.from_pretrained(folder)

    def _context(self, row: Row, test: str, clip: Clip) -> Tensor:
        own = self.cache.latent_array(clip, clip.mark)
        if not row.swapped:
            return own[:]
        clips = self.data.tests[test]
        donor = clips[clips.index(clip) - 1]
        latents = self.cache.latent_array(donor, donor.mark)[:]
        return latents[[i % len(latents) for i in range(own.shape[0])]]

    def _roll_out(self, row: Row, test: str, clip: Clip, load: Callable[[], WorldModel]) -> Iterator[Tensor]:
        model, count, context = load(), self._count(test, clip), self._context(row, test, clip)
        texts, notes = self.cache.texts([clip], model.backbone), self._notes(row, test, clip)
        with inference(model, self.cluster.device, self.settings.train.bfloat16, self.settings.run.compile):
            latents, cost = generation.generate(
                model,
                clip,
                context,
                count,
                seed=row.seed,
                text=texts[0][:][None] if texts else None,
                path=notes.with_suffix(".safetensors"),
                save_every=self.settings.train.save_every,
            )
        sizes = {"budget": model.memory.budget, "parameters": sum(p.numel() for p in model.memory.parameters())}
        write_json(notes, cost | sizes, indent=None)
        return generation.decode(self.codec, context, latents, clip.mark, count)

    def _notes(self, row: Row, test: str, clip: Clip) -> Path:
        return row.folder(self.out) / "notes" / test / f"{clip.name}.json"

    def _video(self, row: Row, test: str, clip: Clip) -> Path:
        return layout.prediction(row.folder(self.out), self.data.perspective, test, clip.name)

    def _score(self, row: Row, test: str, clip: Clip) -> dict[str, Any]:
        if test == layout.MIRROR:
            return self.scorer.against_itself(self._video(row, test, clip), clip.name)
        return self.scorer.against_truth(self._video(row, test, clip), clip)

    def _describe(self, row: Row) -> dict[str, Any]:
        head: dict[str, Any] = {"name": row.label, "perspective": self.data.perspective, "seed": row.seed}
        head["kind"] = "memory" if row.memory and not row.swapped else "control"
        if row.memory is None:
            return head | {"about": CONTROLS[row.name].__doc__}
        if row.swapped:
            return head | {"memory": unstructure(row.memory), "about": "the same model, given another clip's context"}
        notes = [read_json(self._notes(row, "mem_test", clip)) for clip in self.data.tests["mem_test"]]
        path = row.folder(self.out) / "training.json"
        record: dict[str, Any] = read_json(path) if path.exists() else {"seconds": 0.0, "curve": []}
        kept = [[chunk["kept"] for chunk in clip["chunks"]] for clip in notes[: views.SHOWN]]
        return head | {
            "memory": unstructure(row.memory),
            "objectives": unstructure(row.objectives),
            "teacher": self.request.teacher.name if self.request.teacher and row.objectives else None,
            "cost": results.cost(notes, record["seconds"]),
            "curve": record["curve"],
            "stride": self.codec.stride,
            "kept": dict(zip((clip.name for clip in self.data.tests["mem_test"]), kept)),
        }

    def _identity(self, row: Row) -> dict[str, Any]:
        parts = [("operator", row.memory), ("backbone", self.settings.model.backbone)]
        parts += [
            *(("objective", choice) for choice in row.objectives),
            ("teacher", self.request.teacher if row.objectives else None),
        ]
        return {
            f"{kind} {choice.name}": choice.config | {"source": plugin_source(registry().find(kind, choice.name))}
            for kind, choice in parts
            if choice
        }

    def run(self, row: Row) -> None:
        """Train, generate and score a row, and leave it as `row.json` in its folder."""
        folder = row.folder(self.out)
        if row.memory and not row.swapped:
            with self.cluster.together():
                if self.cluster.is_main:
                    workspace.claim_row(folder, self._identity(row))
            self._train(row)
        work = [(test, clip) for test, clips in self.data.tests.items() for clip in clips]
        load = functools.cache(lambda: self._model(row))
        with self.cluster.together():
            for test, clip in track(self.cluster.share(work), f"{row.label}: generating and scoring"):
                if not (path := self._video(row, test, clip)).exists():
                    if row.memory:
                        frames = self._roll_out(row, test, clip, load)
                    else:
                        frames = CONTROLS[row.name](clip, self._count(test, clip), self.codec)
                    generation.write_video(path, frames, clip, self.codec)
                self._notes(row, test, clip).with_suffix(".safetensors").unlink(missing_ok=True)
                self._score(row, test, clip)
        with self.cluster.together():
            if self.cluster.is_main:
                tests = {test: [self._score(row, test, c) for c in clips] for test, clips in self.data.tests.items()}
                paths = [self._video(row, "mem_test", clip) for clip in self.data.tests["mem_test"]]
                views.add_previews(self.out, tests["mem_test"], paths, self.data, self.settings.score)
                floors = results.floors(self.data, self.scorer)
                entry = results.make_row(self._describe(row), tests, floors, self.settings)
                write_json(folder / "row.json", entry | {"folder": folder.relative_to(self.out).as_posix()}, None)
