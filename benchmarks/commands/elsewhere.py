"""For a model that runs elsewhere: write its inputs, and later score the videos that it made from them."""

from pathlib import Path
from typing import Any

import attrs

from memops import MemopsError
from memops.config import structure, unstructure
from memops.files.storage import DRAFTS, check_format, read_json, remove_abandoned, write_json

from ..datasets import layout
from ..datasets.base import MEMORY_TEST
from ..datasets.folder import Folder
from ..evaluation.models.elsewhere import MadeElsewhere, checked_digest
from ..evaluation.models.fitting import Fit, why_not
from ..evaluation.models.forms import FormConfig, Inputs
from ..experiment import runner
from ..planning import splits
from ..planning.plan import Resolved, make_plan, resolved
from ..planning.request import Request, name_and_settings
from ..report.results import Results
from ..support.progress import track

MANIFEST = "export.json"
_FORMAT = 1


@attrs.frozen(kw_only=True)
class ExportedClip:
    """One video to make. `path` is what the model reads its path from, relative to the export."""

    name: str
    path: str
    frames: int
    height: int
    width: int
    fps: float
    seed: int
    digest: str


@attrs.frozen(kw_only=True)
class Manifest:
    """What was exported, with all that it takes to build the same clips again."""

    format: int = _FORMAT
    data: str
    preset: str
    perspective: str
    settings: dict[str, Any]
    form: FormConfig
    clips: list[ExportedClip]

    @classmethod
    def load(cls, folder: Path) -> "Manifest":
        data = read_json(folder / MANIFEST)
        check_format(data, _FORMAT, folder / MANIFEST)
        return structure(data, cls, str(folder / MANIFEST))


def _clip_settings(found: Resolved) -> dict[str, Any]:
    """Write out every setting that decides the clips, with folders named so that they are found from anywhere."""
    spec = found.spec
    own = {key: _anywhere(value) for key, value in spec.dataset.config.items()}
    return {
        "data": own | unstructure(spec.data) | {"tests": [MEMORY_TEST]},
        "world": unstructure(spec.world),
        "model": {"size": list(spec.model.size)},
        "score": {"horizon": spec.score.horizon},
    }


def _anywhere(value: Any) -> Any:
    is_folder = isinstance(value, str) and value and Path(value).expanduser().is_dir()
    return str(Path(value).expanduser().absolute()) if is_folder else value


def export_inputs(request: Request, form: str, out: Path) -> Manifest:
    """Write the image, caption and path of each clip of the memory test. `form` is NAME[:KEY=VALUE…]."""
    name, settings = name_and_settings(form)
    config = structure(settings | {"form": name}, FormConfig, "--form")
    found = resolved(request, for_outside_models=True)
    spec, dataset, inputs = found.spec, found.dataset, Inputs(config)
    clips = splits.load(dataset, spec, training=False).tests[MEMORY_TEST]
    if reason := why_not(inputs, dataset, clips, spec.score.horizon):
        raise MemopsError(f"a model that reads --form {form}: {reason}")
    if any(path.name not in {clip.name for clip in clips} for path in layout.visible(out)):
        raise MemopsError(
            f"{out}: already holds an export or other files, which videos may rest on. Use another --out."
        )

    remove_abandoned(out.rglob(DRAFTS))
    exported = []
    for clip in track(clips, "exporting"):
        shot = Fit(inputs, clip, spec.score.frames(len(clip) - clip.mark)).shot(0, out / clip.name)
        shot.folder.mkdir(parents=True, exist_ok=True)
        path, (height, width) = inputs.write(shot).relative_to(out).as_posix(), shot.size
        exported.append(
            ExportedClip(
                name=clip.name,
                path=path,
                frames=len(shot),
                height=height,
                width=width,
                fps=shot.fps,
                seed=shot.seed,
                digest=clip.digest,
            )
        )
    manifest = Manifest(
        data=str(dataset.root.absolute()) if isinstance(dataset, Folder) else spec.dataset.name,
        preset=spec.preset,
        perspective=spec.perspective,
        settings=_clip_settings(found),
        form=config,
        clips=exported,
    )
    write_json(out / MANIFEST, unstructure(manifest))  # last, so that an export that was cut short has none
    return manifest


def score_videos(request: Request, videos: Path, name: str) -> Results:
    """Score the videos that were made from the export in `request.data`, as a model's row of `request.out`."""
    folder = Path(request.data)
    manifest = Manifest.load(folder)
    digest = checked_digest(videos, {clip.name: clip.frames for clip in manifest.clips})
    model = (MadeElsewhere, attrs.asdict(manifest.form) | {"videos": str(videos), "digest": digest, "label": name})
    exported = attrs.evolve(request, data=manifest.data, preset=manifest.preset, perspective=manifest.perspective)
    plan = make_plan(attrs.evolve(exported, settings=manifest.settings, model=[model]))
    digests = {clip.name: clip.digest for clip in plan.splits.tests[MEMORY_TEST]}
    if digests != {clip.name: clip.digest for clip in manifest.clips}:
        raise MemopsError(
            f"{folder}: the clips of '{manifest.data}' are no longer those that were exported. Score with the same "
            "images, on the machine and with the version of memops that exported them."
        )
    return runner.run(plan)
