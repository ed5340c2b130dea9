"""Figures quoted from the GIM-World paper (arXiv 2606.02436, Table 1). memops measured none of them."""

from .cells import Cell, Line, Table
from .stats import Interval

_COLUMNS = {"MSE ↓": 4, "PSNR ↑": 2, "SSIM ↑": 4, "LPIPS ↓": 4, "RPE trans. ↓": 4, "RPE rot. ↓": 4, "Reproj. ↑": 2}
_TABLE_1 = {
    "first person": {
        "FramePack": (0.0764, 12.04, 0.3763, 0.7062, 0.0269, 0.6536, 73.97),
        "Context-as-Memory": (0.0706, 12.50, 0.3917, 0.6953, 0.0235, 0.5697, 66.14),
        "SSM": (0.0796, 11.96, 0.3953, 0.7439, 0.0379, 0.6702, 53.95),
        "GIM-World": (0.0614, 13.40, 0.4135, 0.6304, 0.0247, 0.4126, 81.70),
    },
    "third person": {
        "FramePack": (0.0735, 12.23, 0.3957, 0.6770, 0.0145, 0.2852, 70.82),
        "Context-as-Memory": (0.0671, 12.81, 0.4051, 0.6480, 0.0241, 0.4385, 69.17),
        "SSM": (0.0928, 11.76, 0.4037, 0.6830, 0.0201, 0.2971, 61.26),
        "GIM-World": (0.0605, 13.58, 0.4303, 0.5974, 0.0106, 0.1588, 87.10),
    },
}
_NOTE = "The paper gives no formula for its reprojection score, so that column cannot be compared with ours."


def table(side: str) -> Table:
    lines = [
        Line(name, {column: Cell(Interval(value), digits) for (column, digits), value in zip(_COLUMNS.items(), values)})
        for name, values in _TABLE_1[side].items()
    ]
    return Table(f"Quoted from GIM-World (arXiv 2606.02436), Table 1: MIND at 720p, {side}", lines, [_NOTE])
