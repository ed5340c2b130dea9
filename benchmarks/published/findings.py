"""The tables of the page of findings. Their words follow from paired intervals, so none claims what is not shown."""

from collections.abc import Iterable, Sequence

import attrs

from . import markdown
from .sheet import SCORES, Sheet
from .store import Store
from .tables import WARP, WHOLE_CACHE, coverage

_TROUBLES = {
    "room": "None: a room just seen",
    "walls": "Walls hide the place",
    "gap": "A long absence",
    "change": "The scene has changed",
    "noise": "Poses are poor",
    "parallax": "Near things, from new places",
    "light": "The light drifts",
    "scale": "Poses have no unit",
}


def _leaders(sheet: Sheet, names: Sequence[str], task: str) -> list[str]:
    """List the best of these rows, and then each that it does not beat by more than the noise."""
    comparison = sheet.comparison(task=task)
    best = comparison.best(names)
    return [best, *(name for name in names if name != best and not comparison.beats(best, name))]


def choices(store: Store, kind: str) -> str:
    """Name the best rows of a kind for each trouble. Those with true depth, or with no budget, are left out."""
    sheet = Sheet.of(store, "suite")
    fair = [name for name in sheet.ranked(kind) if not sheet.rows[name][0].uses_depth and name != WHOLE_CACHE]
    lines = []
    for task in sheet.tasks if fair else ():
        best, *level = _leaders(sheet, fair, task)
        rivals = ", ".join(markdown.name(sheet.rows[name][0]) for name in level)
        lead = sheet.gaps(WARP, task=task).get(best)
        lead_text = markdown.gap(lead, digits=1) if lead else markdown.NOTHING
        trouble = f"{_TROUBLES[task]} (`{task}`)"
        lines.append([trouble, markdown.name(sheet.rows[best][0]), rivals or markdown.NOTHING, lead_text])
    table = markdown.table(["Trouble", "Best", "Within its noise", f"Best − `{WARP}`"], lines, text_columns=3)
    return f"{table}\n\n{coverage(sheet, fair)}"


@attrs.frozen
class Claim:
    """That the row `better` scores higher than `worse`, in a study's own score unless another is named."""

    words: str
    study: str
    better: str
    worse: str
    score: str | None = None
    quoted: str = ""
    """The figures that the GIM-World paper gives for it."""


PAPERS_CLAIMS = (
    Claim("GIM beats Context-as-Memory", "suite", "gim", "context-as-memory", quoted="PSNR 13.40, 12.50"),
    Claim("GIM beats FramePack", "suite", "gim", "framepack", quoted="PSNR 13.40, 12.04"),
    Claim("GIM beats the SSM", "suite", "gim", "ssm", quoted="PSNR 13.40, 11.96"),
    Claim("The geometry loss helps", "ablations", "gim", "gim [objective=none]", quoted="MSE .0614, .0628"),
    Claim("It helps reprojection", "ablations", "gim", "gim [objective=none]", "reprojection", "Reproj. 81.70, 58.80"),
    Claim(
        "It beats Geometry Forcing", "ablations", "gim", "gim [objective=geometry-forcing]", quoted="MSE .0614, .0623"
    ),
    Claim("Its pruning beats even spacing", "ablations", "gim", "gim [pruning=uniform]", quoted="MSE .0614, .0658"),
    Claim("Its pruning beats farthest points", "ablations", "gim", "gim [pruning=fps]", quoted="MSE .0614, .0664"),
    Claim("Full attention beats compact", "ablations", "gim [stride=1]", "gim", quoted="MSE .0608, .0614"),
    Claim("A stride of 2 beats 4", "ablations", "gim", "gim [stride=4]", quoted="MSE .0614, .0651"),
    Claim("A full FFN beats a compact one", "ablations", "gim", "gim [compact_ffn=true]", quoted="MSE .0614, .0696"),
)
_ELSEWHERE = {"learned-codec": "with the learned codec", "freedoom": "on footage", "loops": "on `loops`"}


def _survey_against(rival: str, elsewhere: Iterable[str] = _ELSEWHERE) -> list[Claim]:
    """Ask whether our own memory leads on the suite, which it was developed for, and then in the other studies."""
    on_the_suite = Claim(f"Does `survey` beat `{rival}` on the suite?", "suite", "survey", rival)
    return [on_the_suite, *(Claim(f"And {_ELSEWHERE[study]}?", study, "survey", rival) for study in elsewhere)]


_SINK = "policy:sink"
QUESTIONS = (
    *_survey_against(WARP),
    *_survey_against("context-as-memory"),
    *_survey_against("sweep", elsewhere=["loops"]),
    Claim("Does `mosaic`, given true depth, beat `sweep`?", "suite", "mosaic", "sweep"),
    Claim("Does `vmem`, given true depth, beat `context-as-memory`?", "suite", "vmem", "context-as-memory"),
    Claim("Does the policy `sink` beat `window`?", "suite", _SINK, "policy:window"),
    Claim("Does renumbering add to a sink (`infinity-rope`)?", "suite", "policy:infinity-rope", _SINK),
    Claim("Does replaying the sink (`rolling-sink`)?", "suite", "policy:rolling-sink", _SINK),
    Claim("Does scoring tokens (`deep-forcing`)?", "suite", "policy:deep-forcing", _SINK),
)


def _verdict(store: Store, claim: Claim) -> list[str]:
    """Give the answer, the paired difference, and whether its interval covers training seeds."""
    sheet = Sheet.of(store, claim.study)
    gap = sheet.gaps(claim.worse, claim.score).get(claim.better)
    if gap is None:
        return ["Not run", markdown.NOTHING, markdown.NOTHING]
    answer = "Within the noise" if not gap.excludes_zero else "Yes" if gap.mean > 0 else "The opposite"
    seeds = min(sheet.training_seeds([claim.better, claim.worse]).values(), default=1)
    column = SCORES[claim.score or sheet.study.score]
    return [answer, f"{column.title} {markdown.gap(gap, column.digits)}", "yes" if seeds > 1 else "no"]


def papers_claims(store: Store) -> str:
    lines = [[claim.words, claim.quoted, *_verdict(store, claim)] for claim in PAPERS_CLAIMS]
    return markdown.table(["The paper's claim", "Quoted", "Here", "Difference", "Covers seeds"], lines, text_columns=3)


def what_matters(store: Store) -> str:
    lines = [[question.words, *_verdict(store, question)] for question in QUESTIONS]
    return markdown.table(["Question", "Answer", "Difference", "Covers seeds"], lines, text_columns=2)
