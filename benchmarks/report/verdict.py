"""The report's headline in plain words: who is best, if anyone is. No word claims more than a paired interval."""

from .comparison import Comparison
from .notes import listed
from .overview import Overview
from .stats import FEWEST_CLIPS

_MOST_NAMES = 3


def _lead(comparison: Comparison, name: str, other: str) -> str:
    gap = comparison.difference(name, other)
    return f"{abs(gap.mean if gap else comparison.mean(name) - comparison.mean(other)):.{comparison.column.digits}f}"


def _among_rivals(comparison: Comparison, best: str, title: str) -> str:
    score = f"{comparison.mean(best):.{comparison.column.digits}f}"
    others = [name for name in comparison.rivals if name != best]
    if not others:
        return f"{best} scores {score} in {title}."
    if level := [name for name in others if not comparison.beats(best, name)]:
        named = listed(level) if len(level) <= _MOST_NAMES else f"{len(level)} others"
        return f"{best} scores {score} in {title}, which is within the noise of {named}."
    second = comparison.best(others)
    return f"{best} leads in {title}, ahead of {second} by {_lead(comparison, best, second)}."


def verdict(comparison: Comparison, title: str | None = None) -> str:
    """Say how the best rival stands against the others and the controls. `title` names the score."""
    if not comparison.rivals:
        return ""
    title, digits = title or comparison.column.title, comparison.column.digits
    best = comparison.best(comparison.rivals)
    scores = f"{best} scores {comparison.mean(best):.{digits}f} in {title}"
    too_few = comparison.scored.sum() < FEWEST_CLIPS
    if control := comparison.leading_control():
        doubt = "" if too_few or comparison.beats(control, best) else ", a gap within the noise"
        bar = f"{comparison.mean(control):.{digits}f}"
        return f"None beats the controls: {scores}, and the control {control} {bar}{doubt}."
    if too_few:
        return f"{scores}. There are too few clips to tell a lead from noise."

    sentence = _among_rivals(comparison, best, title)
    if not comparison.baselines:
        return sentence
    if unbeaten := [name for name in comparison.baselines if not comparison.beats(best, name)]:
        control = comparison.best(unbeaten)
        return f"{sentence} Its gap to the control {control}, {_lead(comparison, best, control)}, is within the noise."
    control = comparison.best(comparison.baselines)
    return f"{sentence} It beats the best control, {control}, by {_lead(comparison, best, control)}."


def over_tasks(overview: Overview) -> list[str]:
    """Give the verdict on the mean over tasks, and then say in which tasks a row beats all the controls."""
    sentences = [verdict(overview.mean, f"{overview.mean.column.title}, averaged over {len(overview.tasks)} tasks")]
    wins: dict[str, list[str]] = {}
    for task, comparison in overview.tasks.items():
        for name in comparison.rivals if comparison.baselines else ():
            if all(comparison.beats(name, control) for control in comparison.baselines):
                wins.setdefault(name, []).append(task)
    if wins:
        where = "; ".join(f"{name} in {listed(tasks)}" for name, tasks in wins.items())
        sentences.append(f"Clearly ahead of every control: {where}.")
    elif overview.mean.baselines:
        sentences.append("In no task is a row clearly ahead of every control.")
    return sentences
