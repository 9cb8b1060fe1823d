import sys

import pytest

from captioner.runs import Run
from captioner.training.log import TrainingEvent, open_log
from tests.support.tiny import make_run


def curve(run, stage, tag):
    """As TensorBoard shows it."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(run.path / "tensorboard" / stage)).Reload()
    return [(event.step, event.value) for event in events.Scalars(tag)]


def logged(run, stage, kind, name):
    entries = [e for e in run.log() if (e["stage"], e["kind"]) == (stage, kind)]
    assert entries
    return [(entry["step"], pytest.approx(entry[name], rel=1e-6)) for entry in entries]


@pytest.fixture
def run(tmp_path):
    pytest.importorskip("tensorboard")
    return Run(make_run(tmp_path, "att2in", scst__epochs=1))


def test_tensorboard_shows_what_the_log_holds(run):
    for stage, kind, name in [
        ("xe", "train", "loss"),
        ("xe", "val", "CIDEr"),
        ("scst", "train", "reward"),
        ("scst", "val", "CIDEr"),
    ]:
        assert curve(run, stage, f"{kind}/{name}") == logged(run, stage, kind, name)


def test_tensorboard_gets_the_settings_and_some_captions(run):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(run.path / "tensorboard/xe")).Reload()
    settings, captions = (
        events.Tensors(f"{tag}/text_summary")[-1].tensor_proto.string_val[0].decode()
        for tag in ("settings", "captions")
    )
    assert "    model.width: 32" in settings.splitlines()
    assert captions.startswith("    024.jpg: ") and len(captions.splitlines()) == 6


def test_resuming_drops_the_points_after_the_saved_state(run):
    (step, _), *later = curve(run, "xe", "train/loss")
    assert later
    (events,) = (run.path / "tensorboard/xe").iterdir()
    events.rename(events.with_name("events.out.tfevents.0"))  # they are read in order of name
    with open_log(run, "xe", step, validated=step) as callbacks:
        for callback in callbacks:
            callback(TrainingEvent("train", run.path, "xe", step + 1, 1.5, {}, {"loss": 9.0}))
    assert curve(run, "xe", "train/loss") == logged(run, "xe", "train", "loss")


def test_training_does_without_tensorboard(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    run = Run(make_run(tmp_path, "att2in"))
    assert run.log() and not (run.path / "tensorboard").exists()
