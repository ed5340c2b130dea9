"""Walk through a world by hand, beside models that must draw it from memory."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from memops import MemopsError
from memops.causal.model import is_causal
from memops.files import hub

from .. import players
from ..players import Player

STARTERS = ("starter:gim", "starter:context-as-memory")
MOST_MODELS = 4


def load_players(checkpoints: Sequence[str | Path] = (), policies: Sequence[Any] = ()) -> list[Player]:
    """Load the models to show. Each of the `policies` runs on the causal checkpoint, or else on the starter."""
    checkpoints = list(checkpoints) or ([] if policies else list(STARTERS))
    if policies and not any(is_causal(hub.locate(checkpoint)) for checkpoint in checkpoints):
        checkpoints.append("starter:causal")
    loaded = [
        players.load(checkpoint, policy)
        for checkpoint in checkpoints
        for policy in (policies if policies and is_causal(hub.locate(checkpoint)) else [None])
    ]
    if len(loaded) > MOST_MODELS:
        raise MemopsError(f"walk shows at most {MOST_MODELS} models, not {len(loaded)}")
    if len({(player.model.codec.size, player.chunk) for player in loaded}) > 1:
        raise MemopsError("the models of one walk must have the same size and chunk. Walk with them one at a time.")
    return loaded
