"""Input past what any user brings is refused at once, with its limit."""

import pytest
from helpers import errors, mind


@pytest.mark.parametrize(
    ("words", "limit"),
    [
        (["--vary", f"world.seed={','.join(map(str, range(10_000)))}"], "10,000 values, over the limit of 100"),
        (["--set", "backbone.width=16384", "--set", "backbone.layers=256"], "over the limit of 32 billion"),
    ],
)
def test_a_run_past_a_limit_is_refused_before_anything_is_made(words, limit, tmp_path, capsys):
    assert mind("--memory", "recent", *words, "--out", tmp_path / "out") == 2
    assert limit in errors(capsys)[0] and not (tmp_path / "out").exists()
