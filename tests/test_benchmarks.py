"""The benchmarks still run, and their arithmetic is right. Nothing here asserts a time."""

import subprocess
import sys

import pytest

from benchmarks.flickr8k.tables import verdict
from benchmarks.speed.comparison import table_lines
from benchmarks.speed.contestant import ROOT, Done, Side
from benchmarks.speed.rows import Row
from captioner.metrics.significance import Interval


def test_ratios_are_taken_within_each_round():
    row = Row("Work", [Side("captioner", ""), Side("peer", "")])
    rounds = [
        {
            "captioner": Done(10, seconds=ours, megabytes=5, notes={"waiting share": 0.012}),
            "peer": Done(5, seconds=theirs, megabytes=7),
        }
        for ours, theirs in [(1, 1), (2, 4), (10, 15)]
    ]
    expected = "| Work | 5.0 | 5 | peer | 3.00 (2.00–4.00) | 7 | waiting 1.2% |"
    assert table_lines(row, rounds) == [expected]


@pytest.mark.slow
@pytest.mark.parametrize("row", ["xe-lbpf", pytest.param("gpu-scst-lbpf", marks=pytest.mark.gpu)])
def test_a_row_runs_without_any_data(row):
    command = [sys.executable, "-m", "benchmarks.speed", row, "--tiny", "--rounds", "1"]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert "step, LBPF |" in output


@pytest.mark.parametrize(
    ("gains", "expected"),
    [
        ([(3, 1, 5)], "Supported"),
        ([(1.5, 0.5, 2.5)], "Cannot tell"),  # inside the spread between seeds
        ([(3, -1, 7)], "Cannot tell"),
        ([(-3, -5, -1), (3, 1, 5), (4, 2, 6)], "Supported in 2; contradicted in 1"),
    ],
)
def test_a_claim_must_clear_both_kinds_of_noise(gains, expected):
    assert verdict([Interval(*gain) for gain in gains], spread=2) == expected
