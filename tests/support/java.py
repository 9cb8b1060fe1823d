"""The real Java where there is one, and a stand-in that fails on request."""

import shutil
import sys
import textwrap

import pytest

needs_java = pytest.mark.skipif(not shutil.which("java"), reason="needs Java")


def stand_in_java(folder, monkeypatch, body, version="11.0.2"):
    """Make a Python script the Java of this test. `body` runs for anything but -version."""
    script = folder / "java"
    script.write_text(
        f"#!{sys.executable} -S\n"
        "import json, os, sys, time\n"
        "if sys.argv[1:] == ['-version']:\n"
        f"    print('openjdk version \"{version}\"', file=sys.stderr)\n"
        "    sys.exit()\n" + textwrap.dedent(body)
    )
    script.chmod(0o755)
    monkeypatch.setenv("CAPTIONER_JAVA", str(script))
    monkeypatch.delenv("CAPTIONER_SPICE_JAVA", raising=False)


def hide_java(monkeypatch, folder):
    monkeypatch.setenv("PATH", str(folder))
    for variable in ("CAPTIONER_JAVA", "CAPTIONER_SPICE_JAVA"):
        monkeypatch.delenv(variable, raising=False)
