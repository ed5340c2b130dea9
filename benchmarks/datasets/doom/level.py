"""Where a player can walk in a level, from the game's WAD file. Lengths are in map units."""

import math
import re
from pathlib import Path

import attrs
import numpy as np
from scipy import ndimage, sparse
from scipy.sparse.csgraph import dijkstra

CELL = 16
_CLEARANCE = 2
"""How many cells a walker keeps from every obstacle."""
_LEAST_LEEWAY, _MOST_LEEWAY = 0.25, 3
_NEAR_A_WALL, _WALL_COST = 5, 8
_MOVES = np.array([(i, j) for i in (-1, 0, 1) for j in (-1, 0, 1) if i or j])
STEP_HEIGHT, PLAYER_HEIGHT = 24, 56
_BLOCKS_PLAYERS, _NO_SIDE = 0x1, 0xFFFF
_SOLID_THINGS = [*range(25, 34), *range(35, 38), *range(41, 58), 70, *range(73, 79), 85, 86, 2028, 2035]
"""The types of pillars, lamps, trees, barrels and the like."""

_ANIMATED_FLOOR = re.compile(rb"NUKAGE|[FS]WATER|LAVA|BLOOD|RROCK0[5-8]|SLIME(0|1[0-2])")
"""Walks keep off these, since no memory could foresee their next picture."""

_ENTRY = np.dtype([("offset", "<i4"), ("size", "<i4"), ("name", "S8")])
_LUMPS_A_LEVEL = 10
_LUMPS = {
    "THINGS": np.dtype([("at", "<i2", 2), ("angle", "<i2"), ("type", "<i2"), ("flags", "<i2")]),
    "LINEDEFS": np.dtype([("ends", "<u2", 2), ("flags", "<u2"), ("special", "<u2", 2), ("sides", "<u2", 2)]),
    "SIDEDEFS": np.dtype([("textures", "V28"), ("sector", "<u2")]),
    "VERTEXES": np.dtype([("at", "<i2", 2)]),
    "SECTORS": np.dtype([("floor", "<i2"), ("ceiling", "<i2"), ("flat", "S8"), ("other", "V14")]),
}


def _read_lumps(wad: Path, name: str) -> dict[str, np.ndarray]:
    count, offset = np.fromfile(wad, "<i4", count=2, offset=4)
    directory = np.fromfile(wad, _ENTRY, count=count, offset=offset)
    marker = directory["name"].tolist().index(name.upper().encode())
    entries = {entry["name"].decode(): entry for entry in directory[marker + 1 : marker + 1 + _LUMPS_A_LEVEL]}
    return {
        lump: np.fromfile(wad, kind, count=entries[lump]["size"] // kind.itemsize, offset=entries[lump]["offset"])
        for lump, kind in _LUMPS.items()
    }


def _draw(lines: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """A mask of the cells that `lines` [n, 2, 2], whose ends are given in cells, pass through."""
    start, span = lines[:, 0], lines[:, 1] - lines[:, 0]
    counts = 2 + (2 * np.abs(span).max(1)).astype(int)
    line = np.repeat(np.arange(len(lines)), counts)
    along = (np.arange(len(line)) - (counts.cumsum() - counts)[line]) / (counts[line] - 1)
    cells = np.rint(start[line] + along[:, None] * span[line]).astype(int)
    mask = np.zeros(shape, dtype=bool)
    mask[cells[:, 0], cells[:, 1]] = True
    return mask


def _enclosed(lines: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """A mask of the cells inside the outlines `lines` [n, 2, 2]: those with an odd number of lines before them."""
    crossings = np.zeros(shape, dtype=int)
    for (x0, y0), (x1, y1) in lines:
        rows = np.arange(math.ceil(min(y0, y1)), math.ceil(max(y0, y1)))
        if len(rows):
            crossings[np.ceil(x0 + (rows - y0) * (x1 - x0) / (y1 - y0)).astype(int), rows] += 1
    return crossings.cumsum(0) % 2 == 1


def _graphs(clearance: np.ndarray) -> tuple[sparse.csr_matrix, sparse.csr_matrix]:
    """Moves between neighbouring cells whose `clearance` is not 0: by length, and by a cost that shuns walls."""
    cells, room = np.argwhere(clearance > 0), clearance[clearance > 0]
    numbers = np.full(clearance.shape, -1)
    numbers[tuple(cells.T)] = np.arange(len(cells))
    neighbours = cells[:, None] + _MOVES
    others = numbers[neighbours[..., 0], neighbours[..., 1]]
    start, move = np.nonzero(others >= 0)
    end = others[start, move]
    length = np.linalg.norm(_MOVES, axis=1)[move]
    cost = length * (1 + _WALL_COST / (room[start] * room[end]))
    shape = (len(cells), len(cells))
    return sparse.csr_matrix((length, (start, end)), shape), sparse.csr_matrix((cost, (start, end)), shape)


@attrs.frozen(eq=False)
class Level:
    """A grid whose cell (i, j) is centred on `origin` + CELL · (i, j). Doors count as shut.

    A node is a row of `cells` [n, 2], the cells where a walker can be. Distances are in cells.
    """

    origin: np.ndarray
    cells: np.ndarray
    leeway: np.ndarray
    """How far from each node a walker may stray."""
    opaque: np.ndarray
    """A mask of the walls that reach from floor to ceiling."""
    indoors: np.ndarray
    """The nodes near such a wall."""
    lengths: sparse.csr_matrix
    costs: sparse.csr_matrix

    @classmethod
    def read(cls, wad: Path, name: str) -> "Level":
        lumps = _read_lumps(wad, name)
        lines, things = lumps["LINEDEFS"], lumps["THINGS"]
        ends = lumps["VERTEXES"]["at"][lines["ends"]].astype(int)
        origin = (ends.min((0, 1)) // CELL - 1) * CELL
        ends = (ends - origin) / CELL
        shape = tuple(ends.max((0, 1)).astype(int) + 3)

        missing = lines["sides"] == _NO_SIDE
        numbers = lumps["SIDEDEFS"]["sector"][np.where(missing, 0, lines["sides"])]
        sectors = lumps["SECTORS"][numbers]
        floors, ceilings = sectors["floor"].astype(int), sectors["ceiling"].astype(int)
        opening = np.where(missing.any(1), 0, ceilings.min(1) - floors.max(1))
        impassable = (opening < PLAYER_HEIGHT) | (np.abs(floors[:, 0] - floors[:, 1]) > STEP_HEIGHT)
        impassable |= (lines["flags"] & _BLOCKS_PLAYERS) > 0

        blocked = _draw(ends[impassable], shape)
        spots = np.rint((things["at"] - origin) / CELL).astype(int).clip(0, np.subtract(shape, 1))
        blocked[tuple(spots[np.isin(things["type"], _SOLID_THINGS)].T)] = True
        clearance = ndimage.distance_transform_edt(~blocked)

        animated = np.array([bool(_ANIMATED_FLOOR.match(flat)) for flat in lumps["SECTORS"]["flat"]])
        dry = ~missing & ~animated[numbers]
        free = (clearance >= _CLEARANCE) & _enclosed(ends[dry[:, 0] != dry[:, 1]], shape)
        # Where the level's makers placed nothing, they did not expect a player.
        regions, _ = ndimage.label(free)
        walkable = free & np.isin(regions, regions[tuple(spots.T)])
        opaque = _draw(ends[opening <= 0], shape)
        indoors = np.flatnonzero(ndimage.maximum_filter(opaque, 2 * _NEAR_A_WALL + 1)[walkable])
        leeway = clearance[walkable] - _CLEARANCE + _LEAST_LEEWAY
        return cls(origin, np.argwhere(walkable), leeway, opaque, indoors, *_graphs(clearance * walkable))

    def distances(self, node: int, limit: float) -> np.ndarray:
        """How far a walk from `node` to each node is; infinite beyond `limit`."""
        return dijkstra(self.lengths, indices=node, limit=limit)

    def path(self, start: int, goal: int, longest: float, lane: complex = 0) -> np.ndarray:
        """Points [n, 2] from one node to another at most `longest` away, each moved by `lane` times its leeway."""
        dearest = longest * (1 + _WALL_COST / _CLEARANCE**2)
        _, towards_goal = dijkstra(self.costs, indices=goal, limit=dearest + 1, return_predecessors=True)
        nodes = [start]
        while nodes[-1] != goal:
            nodes.append(towards_goal[nodes[-1]])
        aside = np.outer(self.leeway[nodes].clip(max=_MOST_LEEWAY), [lane.real, lane.imag])
        return self.origin + CELL * (self.cells[nodes] + aside)

    def hidden(self, eyes: np.ndarray, nodes: np.ndarray) -> np.ndarray:
        """[eyes, nodes]: whether a wall stands between the two."""
        start = self.cells[eyes][:, None]
        span = self.cells[nodes] - start
        along = np.linspace(0, 1, 2 * np.abs(span).max() + 1)[:, None, None, None]
        lines = np.rint(start + along * span).astype(int)
        return self.opaque[lines[..., 0], lines[..., 1]].any(0)
