import io
import itertools
import logging
import sys
import threading

import pytest

from extract.base import progress
from extract.base.progress import activity, beat, counted, counting, idle, reporting


@pytest.fixture
def after(monkeypatch, capsys):
    """What the heartbeat says once this many more seconds have passed on a made-up clock."""
    now = [0.0]
    monkeypatch.setattr(progress, "monotonic", lambda: now[0])
    monkeypatch.setattr(progress, "QUIET_SECONDS", 3)
    monkeypatch.setattr(progress, "_POLL_SECONDS", 3600)

    def wait(seconds):
        now[0] += seconds
        beat()
        out, err = capsys.readouterr()
        assert out == ""
        return err

    return wait


def test_silence_is_broken_by_the_innermost_task(after):
    with reporting("Working"):
        assert after(2) == ""
        assert after(1) == "Working (00:03)\n"
        with counting("xe", 1000, "steps", done=400) as steps:
            steps.advance(20)
            steps.note = "loss 2.5"
            line = "xe: 420 of 1,000 steps (00:04, 01:56 left, 5.00 a second, loss 2.5)\n"
            assert after(4) == line
            with activity("Saving"):
                assert after(1) == ""
                assert after(2) == "Saving (00:03)\n"
        assert after(4) == "Working (00:14)\n"


def test_a_log_slows_to_a_line_a_minute(after):
    with reporting("Working"):
        spoken = [second for second in range(1, 3601) if after(1)]
    assert spoken[0] == 3 and len(spoken) < 75
    assert {later - earlier for earlier, later in itertools.pairwise(spoken[-50:])} == {60}


def test_control_characters_in_a_message_are_spelt_out(after):
    with reporting("Working"):
        logging.getLogger("extract.test").info("a \x1b[2J dog")
        assert after(0) == "a \\x1b[2J dog\n"


def test_a_log_record_counts_as_speaking_and_waiting_needs_none(after):
    with reporting("Working"):
        after(2)
        logging.getLogger("extract.test").warning("careful")
        assert after(2) == "Warning: careful\n"
        with idle():
            assert after(60) == ""


def test_loops_and_bytes_are_counted(after):
    with reporting("Working"):
        lines = [after(4) for _ in counted("ab", "Reading", unit="files")]
        with counting("Fetching", unit="bytes") as fetched:
            fetched.advance(800e6)
            lines.append(after(4))
    assert lines == [
        "Reading: 0 of 2 files (00:04)\n",
        "Reading: 1 of 2 files (00:08, 00:08 left, 0.12 a second)\n",
        "Fetching: 800 MB (00:04, 200 a second)\n",
    ]


def test_a_terminal_gets_a_bar_that_is_wiped_even_after_an_error(after, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    monkeypatch.setattr(progress, "_BAR_DELAY_SECONDS", 0)
    with pytest.raises(KeyError), reporting("Working"):
        unfinished = counted("ab", "Reading")
        next(unfinished)
        after(60)
        raise KeyError
    *drawn, wiped, rest = terminal.getvalue().split("\r")
    assert "| Reading: 0 of 2 images" in drawn[1]
    assert "\n" not in terminal.getvalue() and wiped.isspace() and rest == ""


@pytest.fixture
def said(monkeypatch):
    """The lines of a real heartbeat that never waits."""
    lines = []
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    monkeypatch.setattr(progress, "_POLL_SECONDS", 0.001)
    monkeypatch.setattr(progress, "say", lines.append)
    return lines


def test_only_the_leading_process_speaks(said, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    with reporting("Working"):
        logging.getLogger("captioner.test").warning("said by the leader too")
        for thread in threading.enumerate():
            if thread.name == "heartbeat":
                thread.join(60)
    assert said == []
