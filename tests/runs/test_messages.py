"""A host program can silence or capture what a run says."""

import logging
import sys

from helpers import TINY

from memops import harness


def run(out):
    harness.run("recent", steps=1, metrics="psnr", settings=TINY, out=out)


def test_messages_reach_standard_error_until_they_are_silenced(tmp_path, capsys, caplog):
    run(tmp_path / "a")
    assert "recent, seed 0: training: 1/1" in capsys.readouterr().err and "training: 1/1" in caplog.text
    with caplog.at_level(logging.ERROR, logger="memops"):
        run(tmp_path / "b")
    assert capsys.readouterr() == ("", "")


def test_a_host_that_prints_its_own_log_sees_each_message_once(tmp_path, capsys, monkeypatch):
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(logging.Formatter("host: %(message)s"))
    monkeypatch.setattr(logging.getLogger(), "handlers", [handler])
    run(tmp_path)
    lines = capsys.readouterr().err.splitlines()
    assert lines and all(line.startswith("host: ") for line in lines)
