"""What goes into a paper: charts, maps and LaTeX."""

import re
import shutil
import subprocess
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from scored_rows import COLUMNS, row, table

from benchmarks.datasets.base import ClipOptions, WorldConfig
from benchmarks.datasets.worlds.clips import RoomWorld
from benchmarks.report import formats, publish, tables, views
from benchmarks.report.cells import Line, Table
from benchmarks.report.charts import drawing, path_map, scores
from benchmarks.report.comparison import Comparison
from benchmarks.report.grouping import sections
from benchmarks.report.results import Varied

AWKWARD = ["[x] a_b & 5% #1 $x^2$ ~{}\\relax", "*λ=0.5, ±2° é ą 記憶 😀", "gim --stride"]
pytestmark = pytest.mark.usefixtures("with_charts")


@pytest.fixture
def no_pdfs():
    """Here they are made."""


def compared(results):
    (section,) = sections(results)
    return Comparison.of(section.groups(), "mem_test", "psnr", COLUMNS["psnr"])


def varied(series, values, score=15, kind="memory"):
    return [
        row(f"{series} @ k={value}", score + place, kind, varied=Varied(series, value, place))
        for place, value in enumerate(values)
    ]


def test_a_method_has_one_colour_in_every_task_and_at_every_value():
    rows = [row("a", 10, task="walls"), row("b", 20, task="walls"), row("b", 5, task="gap"), *varied("c", [2, 4])]
    colours = {name: style["color"] for name, style in drawing.styles(rows).items()}
    assert colours["c @ k=2"] == colours["c @ k=4"] and len(set(colours.values())) == 3
    for ranked in ([rows[0], rows[1]], [row("b", 5, task="walls"), rows[0]]):
        (axes,) = scores.ranking(compared(table(*ranked)), drawing.styles(rows)).figure().axes
        dots = [line.get_color() for line in axes.lines if line.get_marker() == "o"]
        assert dots == [colours[label.get_text()] for label in axes.get_yticklabels()]


def test_the_codecs_ceiling_does_not_flatten_a_curve():
    results = table(
        *varied("policy:sink", [2, 4], kind="policy"), row("codec", 30, "control"), row("mean", 14, "control")
    )
    (axes,) = scores.along_axis(compared(results), drawing.styles(results.rows), "k").figure().axes
    assert [line.get_label() for line in axes.lines] == ["policy:sink", "mean"] and axes.get_ylim()[1] < 17


def test_no_words_are_cut_off_at_a_columns_width():
    long = "context-as-memory [nearness=0.5, distrust=0.25, objective=geometry-forcing] (the second run)"
    results = table(*varied(long, ["a rather long value", "another one"]), *(row(f"memory {n}", 12) for n in range(12)))
    comparison, styles = compared(results), drawing.styles(results.rows)
    for chart in (scores.ranking(comparison, styles), scores.along_axis(comparison, styles, 3 * "backbone.cameras ")):
        with matplotlib.rc_context(drawing._STYLE):
            figure = chart.figure()
            drawn = figure.get_tightbbox(FigureCanvasAgg(figure).get_renderer())
        assert figure.get_figwidth() == 3.3 and min(drawn.x0, drawn.y0) >= 0
        assert drawn.x1 <= 3.3 and drawn.y1 <= figure.get_figheight()


def test_a_chart_of_one_point_is_left_out():
    def drawn(steps):
        one = row("a", 1, curve=[{"step": step, "flow": 1.0} for step in steps])
        return scores.training({"a": [one]}, drawing.styles([one]))

    assert not any(drawn([1]).values()) and drawn([1, 2])["Training loss: flow"]


def test_every_chart_is_a_pdf_and_an_svg_and_only_our_outdated_ones_are_removed(tmp_path):
    curve = [{"step": step, "flow": 1.0} for step in (1, 2)]
    publish.publish(tmp_path, table(*(row(name, 10, curve=curve) for name in AWKWARD)))
    charts = tmp_path / "charts"
    assert {path.name for path in charts.iterdir()} == {
        f"{name}.{kind}" for name in ("psnr", "training-loss-flow") for kind in ("pdf", "svg")
    }
    pdf = (charts / "psnr.pdf").read_bytes()
    assert b"/FontFile2" in pdf and b"/Type3" not in pdf
    assert "gim --stride" in ElementTree.parse(charts / "psnr.svg").getroot().itertext()
    (charts / "mine.pdf").write_bytes(pdf)
    publish.publish(tmp_path, table(row("a", 10)))
    assert {path.name for path in charts.iterdir()} == {"psnr.pdf", "psnr.svg", "mine.pdf"}


def test_a_map_has_the_walls_and_numbers_its_frames():
    (clip,) = RoomWorld().clips("validation", ClipOptions(world=WorldConfig(test_clips=1)))
    walls, room = np.array(views._walls(clip, len(clip))), clip.footage.scene
    points = clip.cameras.positions[0, 0].numpy() + walls @ clip.ground_plane().numpy().T
    boxes = np.concatenate([room.walls[None], room.crates])[:, :, None, ::2]
    outside = np.maximum(boxes[:, 0] - points[:, ::2], points[:, ::2] - boxes[:, 1]).max(-1)
    assert len(walls) > 200 and np.abs(outside).min(0).max() < 0.1

    drawn = path_map("<a> & b\x01", clip.ground_path().tolist(), clip.mark, [3, 12], target=52, walls=walls)
    assert {"<a> & b", "3", "12", "52"} <= set(ElementTree.fromstring(drawn).itertext())


@pytest.mark.parametrize("alone", [True, False])
def test_the_latex_compiles_as_it_is_and_inside_a_paper(tmp_path, alone):
    if not shutil.which("pdflatex"):
        pytest.skip("needs pdflatex on PATH")
    results = table(row("good", 30, uses_depth=True), *(row(name, 10) for name in AWKWARD), row("mean", 9, "control"))
    results.baseline = "mean"
    built = list(tables.build(results))
    wide = Line("wide", {str(column): built[0].lines[0].cells["PSNR ↑"] for column in range(10)})
    built[1:1] = [Table("Wide", [wide], [])]
    (tmp_path / "tables.tex").write_text(text := formats.latex(built * (20 if alone else 1)), encoding="utf-8")
    paper = r"\documentclass[twocolumn]{article}\usepackage{booktabs,graphicx}\begin{document}\input{tables}"
    (tmp_path / "paper.tex").write_text(paper + r"\message{the paper goes on}\end{document}")
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "tables" if alone else "paper"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace", check=False)
    assert done.returncode == 0 and "Overfull" not in done.stdout, done.stdout[-2000:]
    assert alone or "the paper goes on" in re.sub(r"\n", "", done.stdout)
    assert r"PSNR $\uparrow$" in text and r"$-$20.00 {\scriptsize [$-$20.00, $-$20.00]}" in text
