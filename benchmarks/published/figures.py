"""The manual's charts."""

from matplotlib.axes import Axes

from ..report.charts import drawing
from ..report.charts.drawing import Chart
from ..report.results import Row
from .sheet import SCORES, Sheet
from .store import Store
from .studies import BUDGETS, POLICY_PREFIX
from .tables import WARP

_WIDE_INCHES = (5.0, 3.0)


def budgets(store: Store) -> Chart:
    """Draw each policy's score against its budget. A row that has no budget is a level line."""
    suite = Sheet.of(store, "suite")
    means = {budget: Sheet.of(store, study).means() for budget, study in BUDGETS.items()}
    names = [name for name in (*suite.ranked("policy"), WARP) if name in suite.rows]
    styles = drawing.styles([Row(name=n, perspective="1st", seed=0, kind=suite.rows[n][0].kind) for n in names])

    def draw(axes: Axes) -> None:
        for name in names:
            scores = {budget: own[name].mean for budget, own in means.items() if name in own}
            look = {"label": name.removeprefix(POLICY_PREFIX), "gid": "named", **styles[name]}
            if len(scores) == 1 or name == WARP:
                axes.axhline(next(iter(scores.values())), **look)
            else:
                axes.plot(list(scores), list(scores.values()), marker="o", markersize=3, **look)
        axes.set_xscale("log")
        axes.set_xticks(list(BUDGETS), [str(budget) for budget in BUDGETS])
        axes.minorticks_off()

    return Chart(draw, x="Budget (latents)", y=f"{SCORES[suite.study.score].title} (dB)", size=_WIDE_INCHES)
