"""ViZDoom as a renderer: it is told where to stand, and reports what it sees and its exact pose."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from memops import MemopsError
from memops.interfaces import Size

from .level import PLAYER_HEIGHT

METRES_A_UNIT = 1 / 32
TALLNESS = 1.2
"""The engine draws heights this much larger than widths. Poses are stretched alike, so that pixels are square."""
SCREENS = ((120, 160), (240, 320), (480, 640))
_SETTLING_TICS = 20
_SWITCHES = ("god", "freeze", "chase")
_OVERLAYS = ("hud", "weapon", "crosshair", "messages", "screen_flashes", "particles", "decals", "effects_sprites")
_EYE_HEIGHT = 41
_UNITS_A_CODE, _UNITS_AT_ZERO = 7.16, 10.5
"""Fitted to the levels' own geometry. Walls start at 6.5 and floors at 14.5, and a code does not say which it is."""
DEPTH_ERROR = 0.25
"""In metres: those 4 units, and half a code."""


class View(NamedTuple):
    pixels: np.ndarray
    """uint8 [H, W, 3]"""
    depth_codes: np.ndarray
    """uint8 [H, W], which `metres` reads."""
    pose: np.ndarray
    """The eye's x, y and z in map units, and the heading in degrees."""


def library() -> ModuleType:
    try:
        import vizdoom
    except ImportError as error:
        raise MemopsError(f"--data doom needs ViZDoom ({error}). Run: pip install '.[doom]'") from None
    return vizdoom


def game_file() -> Path:
    """Freedoom: Phase 2, as it comes with ViZDoom."""
    return Path(str(library().__file__)).parent / "freedoom2.wad"


def metres(codes: np.ndarray) -> np.ndarray:
    """The z-depth that depth codes stand for, and 0 where it is unknown."""
    return np.where(codes > 0, METRES_A_UNIT * (_UNITS_AT_ZERO + _UNITS_A_CODE * codes), 0).astype(np.float32)


class Engine:
    def __init__(self, game: Any) -> None:
        self._game = game
        # The sky, and every wall beyond a certain distance, share one code, which grows with the screen.
        self._too_far = 255 * game.get_screen_height() // 480

    def views(self, level: str, places: np.ndarray, headings: np.ndarray) -> Iterator[View]:
        """What is seen from whole-numbered `places` [F, 2] at `headings` [F], in a level started afresh."""
        game = self._game
        game.set_doom_map(level)
        game.set_seed(0)
        game.new_episode()
        # A warp upsets the height of the player's own eye. A chase camera at no distance keeps a fixed one.
        for command in ("chase_dist 0", f"chase_height {_EYE_HEIGHT - PLAYER_HEIGHT}", *_SWITCHES):
            game.send_game_command(command)
        game.make_action([0], _SETTLING_TICS)
        facing = game.get_state().game_variables[3]
        for (x, y), heading in zip(places, headings):
            game.send_game_command(f"warp {x} {y}")
            game.make_action([(facing - heading + 180) % 360 - 180])
            state = game.get_state()
            if state is None or tuple(state.game_variables[:2]) != (x, y):
                raise MemopsError(f"ViZDoom did not stay at ({x}, {y}) in {level}. Try another world.seed.")
            facing = state.game_variables[3]
            pose = np.add(state.game_variables, (0, 0, _EYE_HEIGHT, 0))
            unknown = (state.depth_buffer == self._too_far) | (state.depth_buffer == 255)
            yield View(state.screen_buffer, state.depth_buffer * ~unknown, pose)
        for command in _SWITCHES:  # some would outlast the level
            game.send_game_command(command)
        game.make_action([0], _SETTLING_TICS)


@contextmanager
def running(screen: Size) -> Iterator[Engine]:
    """The engine, with one of `SCREENS`."""
    vizdoom = library()
    height, width = screen
    game = vizdoom.DoomGame()
    game.set_doom_game_path(str(game_file()))
    game.set_screen_resolution(getattr(vizdoom.ScreenResolution, f"RES_{width}X{height}"))
    game.set_screen_format(vizdoom.ScreenFormat.RGB24)
    game.set_depth_buffer_enabled(True)
    game.set_window_visible(False)
    for overlay in _OVERLAYS:
        getattr(game, f"set_render_{overlay}")(False)
    game.add_game_args("-nomonsters +sv_cheats 1")
    game.set_available_buttons([vizdoom.Button.TURN_LEFT_RIGHT_DELTA])
    pose = ("POSITION_X", "POSITION_Y", "POSITION_Z", "ANGLE")
    game.set_available_game_variables([getattr(vizdoom.GameVariable, name) for name in pose])

    with tempfile.TemporaryDirectory(prefix="memops-doom-") as folder:
        try:
            _start_in(game, folder)
            yield Engine(game)
        except (vizdoom.ViZDoomErrorException, vizdoom.ViZDoomUnexpectedExitException) as error:
            raise MemopsError(f"ViZDoom stopped: {error}") from None
        finally:
            game.close()


def _start_in(game: Any, folder: str) -> None:
    """The engine reads and writes its settings in the folder that it starts in, and has no option for another."""
    previous = Path.cwd()
    os.chdir(folder)
    try:
        game.init()
    finally:
        os.chdir(previous)
