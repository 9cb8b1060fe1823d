"""What the loop saves, logs and says."""

import signal
import threading
import time
from itertools import count

import numpy as np
import pytest
import torch

from captioner.data.features import load_batches
from captioner.recipes.settings import CrossEntropySettings, StageSettings
from captioner.runs import Run
from captioner.runs.tensors import read_tensors, write_tensors
from captioner.training.objectives.cross_entropy import CrossEntropy
from captioner.training.process_group import ProcessGroup
from captioner.training.updater import Updater
from extract.base import progress
from extract.base.errors import CaptionerError
from extract.store import FeatureStore
from tests.support.models import CPU, build, random_features
from tests.support.tiny import make_data, train_tiny


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return make_data(tmp_path_factory.mktemp("data"))


def before_each_step(monkeypatch, action):
    step = Updater.step
    monkeypatch.setattr(Updater, "step", lambda *a, **k: (action(), step(*a, **k))[1])


@pytest.mark.parametrize("stage", ["xe", "scst"])
def test_the_entry_after_a_resume_covers_the_steps_before_it(stage, data, tmp_path, monkeypatch):
    options = {"xe__epochs": 1, "scst__epochs": 1, "scst__validations_per_epoch": 1}
    train_tiny(*data, tmp_path / "whole", "updown", **options)

    steps = count(1)

    def interrupt():
        if next(steps) == {"xe": 2, "scst": 5}[stage]:  # A stage has three.
            signal.raise_signal(signal.SIGINT)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt, match=f"{stage} step 2"):
        before_each_step(patch, interrupt)
        train_tiny(*data, tmp_path / "stopped", "updown", **options)
    train_tiny(*data, tmp_path / "stopped", "updown", **options)
    whole, stopped = (
        [{k: v for k, v in entry.items() if "seconds" not in k} for entry in Run(path).log()]
        for path in (tmp_path / "whole", tmp_path / "stopped")
    )
    assert stopped == whole


def test_a_log_file_hears_of_the_steps_between_validations(data, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    before_each_step(monkeypatch, progress.beat)
    train_tiny(*data, tmp_path / "run", "updown", xe__epochs=1, runtime__log_steps=1)
    line = next(text for text in capsys.readouterr().err.splitlines() if "xe: 2 of 3 steps" in text)
    assert f"loss {Run(tmp_path / 'run').log()[1]['loss']:.3f}" in line


@pytest.mark.parametrize(
    ("extra", "advice"),
    [(0, "8 images at once .* xe.accumulation"), (999, "000.jpg alone has 1,000 sentences")],
)
def test_running_out_of_memory_names_the_setting_or_the_image(
    extra, advice, data, tmp_path, monkeypatch
):
    captions = tmp_path / "captions.jsonl"
    rows = data[1].read_text()
    captions.write_text(rows + rows.splitlines(keepends=True)[0] * extra)

    def prepare(self, model, keys, *rest, real=CrossEntropy.prepare):
        return torch.empty(1 << 50) if "000.jpg" in keys else real(self, model, keys, *rest)

    monkeypatch.setattr(CrossEntropy, "prepare", prepare)
    with pytest.raises(CaptionerError, match=f"out of memory; {advice}"):
        train_tiny(data[0], captions, tmp_path / "run", "updown")


def test_slow_storage_is_read_by_several_threads_at_once(data, monkeypatch):
    store, together = FeatureStore(data[0]), threading.Barrier(8, timeout=20)
    keys, read = [*store][:9], store.read_view

    def slow_read(key, view):
        # The first read shows that the storage is slow; the other eight must be under way together.
        time.sleep(0.01) if key == keys[0] else together.wait()
        return read(key, view)

    monkeypatch.setattr(store, "read_view", slow_read)
    assert len(keys) == 9
    (batch,) = load_batches(store, [keys], ["regions"], CPU)
    expected = np.concatenate([read(key, "regions").features for key in keys])
    assert np.array_equal(batch["regions"].rows, expected)


def updater_of(model):
    return Updater(model, StageSettings(), "float32", ProcessGroup(CPU))


def take_step(updater):
    objective = CrossEntropy(CrossEntropySettings(), {key: [(2, 3, 4)] for key in "abc"})
    torch.manual_seed(0)
    updater.step(objective, [("abc", random_features())], 0, 1e-2)


def test_moments_find_their_parameters_whatever_the_order(tmp_path):
    first, reordered = updater_of(build("bitmulv")), build("bitmulv", seed=1)
    reordered._modules = dict(reversed(reordered._modules.items()))
    second = updater_of(reordered)
    take_step(first)
    first.save(tmp_path / "state", {"step": 1})
    assert second.restore(tmp_path / "state") == {"step": 1}
    for name, updater in {"first": first, "second": second}.items():
        take_step(updater)
        updater.save(tmp_path / name, {})
    ours, theirs = (read_tensors(tmp_path / name)[0] for name in ("first", "second"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize(
    "key", ["optimiser/gone.weight/exp_avg", "adam/0/exp_avg", "adam/999/step"]
)
def test_moments_that_fit_no_parameter_are_refused(key, tmp_path):
    write_tensors(tmp_path / "state", {key: torch.zeros(1, 1)}, {})
    with pytest.raises(CaptionerError, match="fits no parameter"):
        updater_of(build("updown")).restore(tmp_path / "state")
