import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from click.testing import CliRunner

from captioner import devices
from extract.regions.visual_genome import FILE_NAME
from pipelines.commands import main
from pipelines.diagnosis import machine, trial


def test_it_reports_on_everything_and_advises_on_what_is_lacking(tmp_path, monkeypatch):
    monkeypatch.setenv("CAPTIONER_JAVA", "no-such-java")
    monkeypatch.setenv("CAPTIONER_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=50e9))
    result = CliRunner().invoke(main, ["doctor", "--device", "cpu", "--json"])
    report = json.loads(result.stdout)
    assert (result.exit_code, report["healthy"]) == (0, True)
    statuses = {}
    for finding in report["findings"]:
        statuses.setdefault(finding["topic"], []).append(finding["status"])
        assert bool(finding["advice"]) == (finding["status"] != "ok")
    assert f"torch {torch.__version__.split('+')[0]}" in report["findings"][0]["found"]
    assert statuses["java"] == ["note", "note"] and statuses["weights"][0] == "note"
    assert (statuses["disk"], statuses["trial"]) == (["note", "ok", "ok"], ["ok", "ok"])
    assert not (tmp_path / "cache").exists()


def test_cached_weights_are_found(tmp_path, monkeypatch):
    monkeypatch.setenv("CAPTIONER_CACHE", str(tmp_path))
    monkeypatch.setattr(machine.Repository, "has_cached_weights", lambda r: "resnet101" in r.place)
    assert next(machine.weights()).found == "preset paper: none cached for regions"
    (tmp_path / FILE_NAME).touch()
    assert next(machine.weights()).found == "preset paper: cached"


def test_an_unusable_card_fails_with_advice_and_nothing_trains_on_the_cpu(monkeypatch):
    monkeypatch.setenv("CAPTIONER_JAVA", "no-such-java")
    monkeypatch.setattr(devices, "cuda_problem", lambda _: "install a driver")
    result = CliRunner().invoke(main, ["doctor"])
    assert result.exit_code == 1 and "install a driver" in result.stderr
    assert "error device" in result.stdout and "trial" not in result.stdout


@pytest.mark.slow
def test_a_sound_device_passes_the_trial(cuda):
    findings = list(trial.try_device(cuda))
    assert [finding.status for finding in findings] == ["ok", "ok"], findings


def test_a_device_that_computes_wrongly_fails_the_trial(standin, monkeypatch):
    from tests.support.standin.kernels import ON_HOST

    monkeypatch.setitem(ON_HOST, torch.ops.aten.addmm.default, lambda bias, a, b: bias - 3 * a @ b)
    monkeypatch.setattr(trial, "_STEPS", 1)
    finding = next(trial.try_device(standin.device))
    assert finding.status == "error" and "losses differ from the CPU's" in finding.found
