"""The report's headline: who is best, if anyone is."""

from ..datasets.base import MEMORY_TEST
from .grouping import Section, is_baseline
from .tables import Comparison


def verdict(section: Section) -> str:
    groups, key = section.groups(), section.headline
    if key is None or not groups:
        return ""
    column = section.columns[key]
    comparison = Comparison(groups, MEMORY_TEST, key, column)
    if not comparison.rivals:
        return ""
    cells, best = comparison.cells(), comparison.best(comparison.rivals)
    sentences = [f"{best} scores {cells[best].text} in {column.title}."]
    if others := [name for name in comparison.rivals if name != best]:
        second = comparison.best(others)
        lead = abs(comparison.bootstrap.interval(best, second).mean)
        sentences = [f"{best} leads in {column.title}, ahead of {second} by {lead:.{column.digits}f}."]
        if not cells[best].best:
            sentences.append("That is within the noise.")

    baselines = [name for name in comparison.complete if is_baseline(groups[name][0])]
    if not baselines:
        return " ".join(sentences)
    control = comparison.best(baselines)
    if comparison.best([control, best]) == control:
        scores = f"{cells[best].text} in {column.title}, and {control} {cells[control].text}"
        return f"None beats the controls: {best} scores {scores}."
    margin = comparison.bootstrap.interval(best, control)
    doubt = "" if margin.excludes_zero else ", which is within the noise"
    sentences.append(f"It beats the best control, {control}, by {abs(margin.mean):.{column.digits}f}{doubt}.")
    return " ".join(sentences)
