import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_a_sample_of_faults_loses_nothing():
    """In a process of its own, since it forks, which this one's threads would not survive."""
    command = [sys.executable, "-m", "tests.faults", "--sample", "12"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count(" faults\n") == 13
