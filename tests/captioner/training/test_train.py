import json
import shutil
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from captioner.evaluation.predictor import Predictor
from captioner.evaluation.tuning import sweep
from captioner.runs import Run
from captioner.runs.tensors import read_tensors
from captioner.training import loop, validation
from captioner.training.job import train
from extract.base.errors import CaptionerError
from pipelines.scoring.evaluation import evaluate
from tests.support.commands import error_of, run_command
from tests.support.processes import small_disk
from tests.support.tiny import as_options, make_data, make_run, tiny_settings, train_tiny


@pytest.fixture
def data(tmp_path):
    return make_data(tmp_path)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return make_run(tmp_path_factory.mktemp("trained"), xe__epochs=6, scst__epochs=1)


def last_weights(run, stage="xe"):
    tensors, _ = read_tensors(Run(run).state_path(stage))
    return torch.cat(
        [tensors[key].flatten() for key in sorted(tensors) if key.startswith("model/")]
    )


def validates_as(monkeypatch, scores):
    real, scores = validation.by_captions, iter(scores)

    def validate(*arguments):
        return real(*arguments)._replace(score=(score := next(scores)), scores={"CIDEr": score})

    monkeypatch.setattr(validation, "by_captions", validate)


def rewrite(captions, change):
    rows = [change(json.loads(line)) for line in captions.read_text().splitlines()]
    captions.write_text("".join(json.dumps(row) + "\n" for row in rows))


def test_the_best_weights_are_kept_and_the_log_tells_of_both_stages(trained):
    run = Run(trained)
    for stage, best in run.stages().items():
        scores = [e["CIDEr"] for e in run.log() if (e["stage"], e["kind"]) == (stage, "val")]
        assert len(scores) == {"xe": 6, "scst": 2}[stage]
        assert best["scores"]["CIDEr"] == max(scores) > 0
        assert evaluate(trained, stage=stage).scores.overall["CIDEr"] == max(scores)
    rewards = [e for e in run.log() if (e["stage"], e["kind"]) == ("scst", "train")]
    assert {"reward", "words", "bad_endings"} <= rewards[0].keys()


def test_self_critical_training_starts_from_the_best_weights_not_the_last(
    data, tmp_path, monkeypatch
):
    validates_as(monkeypatch, [0.9, 0.1, 0.1, 0.2, 0.2])
    result = train_tiny(
        *data, tmp_path / "run", xe__epochs=3, scst__epochs=1, scst__learning_rate=1e-12
    )
    assert (result.best_stage, result.stages["xe"]["epoch"]) == ("xe", 1)
    best, tuned = (Run(result.run).load_model(stage).state_dict() for stage in ("xe", "scst"))
    torch.testing.assert_close(tuned, best)


def test_a_plateau_lowers_the_rate(data, tmp_path, monkeypatch):
    validates_as(monkeypatch, [0.5, 0.4, 0.6, 0.6, 0.1])
    changes = {"xe__schedule": "plateau", "xe__decay": 0.5, "xe__warmup_steps": 0}
    train_tiny(*data, tmp_path / "run", xe__epochs=5, **changes)
    rates = [e["learning_rate"] for e in Run(tmp_path / "run").log() if e["kind"] == "train"]
    assert rates == pytest.approx([0.01, 0.01, 0.005, 0.005, 0.0025])


def test_more_epochs_continue_exactly_as_a_longer_run(data, tmp_path):
    changes = {"xe__schedule": "step", "xe__sampling_increase": 0.2, "xe__sampling_epochs": 1}
    train_tiny(*data, tmp_path / "long", xe__epochs=3, **changes)
    for epochs in (1, 3):
        train_tiny(*data, tmp_path / "extended", xe__epochs=epochs, **changes)
    assert torch.equal(last_weights(tmp_path / "long"), last_weights(tmp_path / "extended"))
    train_tiny(*data, tmp_path / "seeded", xe__epochs=3, seed=1, **changes)
    assert not torch.equal(last_weights(tmp_path / "long"), last_weights(tmp_path / "seeded"))


def first_moments(run):
    """After one update, Adam's first moment is a tenth of the gradient."""
    tensors, _ = read_tensors(Run(run).state_path("xe"))
    return (
        torch.cat([tensors[key].flatten() for key in sorted(tensors) if key.endswith("exp_avg")])
        * 10
    )


def test_accumulation_and_clipping(data, tmp_path):
    def gradient(name, **changes):
        fixed = {"xe__epochs": 1, "xe__batch_size": 24, "model__dropout": 0, "xe__clip_norm": 0}
        return first_moments(train_tiny(*data, tmp_path / name, "lbpf", **fixed | changes).run)

    whole = gradient("whole")
    torch.testing.assert_close(gradient("pieces", xe__accumulation=5), whole)
    torch.testing.assert_close(gradient("value", xe__clip_value=0.01), whole.clamp(-0.01, 0.01))
    torch.testing.assert_close(gradient("norm", xe__clip_norm=0.01), whole * 0.01 / whole.norm())


def test_resuming_otherwise_names_the_difference(data, tmp_path):
    run = train_tiny(*data, tmp_path / "run").run
    before = last_weights(run)
    with pytest.raises(CaptionerError, match=r"xe\.learning_rate was 0\.01, not 0\.5"):
        train_tiny(*data, run, xe__learning_rate=0.5)
    with pytest.raises(CaptionerError, match="the model was bitmulv, not lbpf"):
        train_tiny(*data, run, "lbpf")
    with pytest.raises(CaptionerError, match="another extractor: imported is else, not test"):
        train_tiny(make_data(tmp_path / "other", identity={"imported": "else"})[0], data[1], run)
    rewrite(data[1], lambda row: {**row, "caption": row["caption"].replace("dog", "wolf")})
    with pytest.raises(CaptionerError, match="captions differ"):
        train_tiny(*data, run)
    assert torch.equal(last_weights(run), before)


def test_init_starts_from_another_runs_weights(trained, data, tmp_path):
    options = {"init": trained, "init_stage": "xe"}
    result = train_tiny(*data, tmp_path / "run", options=options, xe__epochs=0, scst__epochs=1)
    assert result.stages["xe"]["scores"] == Run(trained).stages()["xe"]["scores"]
    assert "scst" in result.stages
    with pytest.raises(CaptionerError, match=r"model\.width is 32, not 64"):
        train_tiny(*data, tmp_path / "wide", options=options, model__width=64)


@pytest.mark.parametrize("model", ["bitmulv", "lbpf"])
def test_glove_limits_the_vocabulary_and_starts_the_embedding(data, tmp_path, model):
    words = ["a", "red", "dog", "runs", "zebra"]
    vectors = np.random.default_rng(0).normal(size=(5, 7)).round(3)
    lines = [" ".join([word, *map(str, row)]) for word, row in zip(words, vectors, strict=True)]
    (tmp_path / "glove.txt").write_text("\n".join(lines))
    options = {"glove": tmp_path / "glove.txt"}
    run = Run(
        train_tiny(*data, tmp_path / "run", model, options=options, xe__learning_rate=1e-9).run
    )
    assert set(run.vocabulary.words) == set(words[:4])
    [table] = [
        v for k, v in run.load_model("xe").state_dict().items() if k.endswith("table.weight")
    ]
    np.testing.assert_allclose(table[run.vocabulary.encode(words[:4])], vectors[:4], atol=1e-6)


def test_missing_features_stop_training_before_it_starts(data, tmp_path):
    rewrite(data[1], lambda row: {**row, "image": row["image"].replace("00", "gone")})
    with pytest.raises(CaptionerError, match=r"10 of 36 images have no .* \(gone0\.jpg, "):
        train_tiny(*data, tmp_path / "run")
    assert not (tmp_path / "run").exists()
    assert train_tiny(*data, tmp_path / "run", data__skip_missing=True).stages


def test_a_file_without_splits_is_divided_by_hash_and_says_so(data, tmp_path):
    rewrite(data[1], lambda row: {"image": row["image"], "caption": row["caption"]})
    options = ["--features", data[0], "--captions", data[1], "--out", tmp_path / "run"]
    result = run_command("train", *options, "--size", "small", *as_options(tiny_settings()))
    assert "a seeded hash of the names picked 4 for val and 4 for test" in result.stderr
    splits = [set(evaluate(tmp_path / "run", name).captions) for name in ("train", "val", "test")]
    assert [len(split) for split in splits] == [28, 4, 4]
    assert len(set.union(*splits)) == 36


def test_a_validation_file_never_overlaps_training(data, tmp_path):
    lines = [line for line in data[1].read_text().splitlines() if '"000.jpg"' in line]
    (tmp_path / "val.jsonl").write_text("\n".join(lines))
    with pytest.raises(
        CaptionerError, match=r"val\.jsonl: .*\(000\.jpg\) are also train .*captions"
    ):
        train_tiny(*data, tmp_path / "run", options={"val_captions": tmp_path / "val.jsonl"})


def test_weights_that_cannot_be_resumed_are_never_replaced(data, tmp_path):
    run = train_tiny(*data, tmp_path / "run").run
    (run / "xe.state.safetensors").unlink()
    before = (run / "xe.safetensors").read_bytes()
    with pytest.raises(CaptionerError, match="to resume from; start from it with --init"):
        train_tiny(*data, run, xe__learning_rate=0.5)
    assert (run / "xe.safetensors").read_bytes() == before
    (run / "xe.safetensors").rename(run / "bundle.json")
    with pytest.raises(CaptionerError, match="is a bundle"):
        train_tiny(*data, run)


def test_a_recipe_files_own_values_hold_at_every_size(data, tmp_path):
    (recipe := tmp_path / "mine.toml").write_text(
        'architecture = "updown"\n[all]\nmodel.width = 16\nxe.epochs = 1\ndecode.max_words = 3\n'
        "[small]\nmodel.width = 8"
    )
    found = Run(train(*data, tmp_path / "run", model=recipe, size="own").run).settings
    assert (found.model.width, found.xe.epochs, found.decode.max_words) == (8, 1, 3)


def test_a_diverging_run_stops_with_its_saved_work_intact(data, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "learning_rate", lambda _, step, *__: 1e-2 if step < 3 else 1e30)
    with pytest.raises(CaptionerError, match="the loss is not finite by xe step"):
        train_tiny(*data, tmp_path / "run", xe__epochs=4)
    assert last_weights(tmp_path / "run").isfinite().all()
    assert evaluate(tmp_path / "run").captions


def test_a_request_that_cannot_work_fails_at_once_and_can_be_corrected(data, tmp_path):
    with pytest.raises(CaptionerError, match="no backward decoder"):
        train_tiny(*data, tmp_path / "run", model__directions=1, decode__direction="backward")
    assert not Run(tmp_path / "run").log()
    assert train_tiny(*data, tmp_path / "run", model__directions=1).stages


def test_out_of_gpu_memory_says_how_to_resume(data, tmp_path, monkeypatch):
    train_tiny(*data, tmp_path / "run", xe__epochs=1)
    with monkeypatch.context() as patch, pytest.raises(CaptionerError, match=r"xe\.accumulation"):
        patch.setattr(loop.Updater, "step", Mock(side_effect=torch.OutOfMemoryError))
        train_tiny(*data, tmp_path / "run")
    train_tiny(*data, tmp_path / "run", xe__accumulation=2)
    assert Run(tmp_path / "run").log()[-1]["epoch"] == 2


def test_a_full_and_then_read_only_disk(data, tmp_path):
    run = tmp_path / "disk" / "run"
    command = [
        "train",
        "--features",
        data[0],
        "--captions",
        data[1],
        "--out",
        run,
        "--size",
        "small",
    ]
    longer = as_options(tiny_settings(xe__epochs=4))
    with small_disk(tmp_path / "disk", "9m") as remount:
        run_command(*command, *as_options(tiny_settings()))
        remount(f"size={shutil.disk_usage(run).used + 50_000}")
        before = last_weights(run)
        assert "safetensors: No space left on device" in error_of(*command, *longer)
        remount("ro")
        assert "Read-only file system" in error_of(*command, *longer)
        assert torch.equal(last_weights(run), before)
        assert evaluate(run).captions
        remount("rw,size=9m")
        run_command(*command, *longer)
        assert [e["epoch"] for e in Run(run).log() if e["kind"] == "val"] == [1, 2, 3, 4]


def test_a_run_moved_with_its_data_or_alone_keeps_working(tmp_path):
    expected = evaluate(make_run(tmp_path / "here")).captions
    there = shutil.move(tmp_path / "here", tmp_path / "there")
    assert evaluate(there / "run").captions == expected
    alone = shutil.move(there / "run", tmp_path / "alone")
    with pytest.raises(CaptionerError, match="pass --features"):
        evaluate(alone)
    data = there / "features", there / "captions.jsonl"
    assert evaluate(alone, features=data[0], captions=data[1]).captions == expected
    assert train_tiny(*data, alone, xe__epochs=3).stages


def test_altered_weights_are_noticed(trained, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    data = (run / "xe.safetensors").read_bytes()
    for damaged in (data[:-9], data[:-9] + bytes(9)):
        (run / "xe.safetensors").write_bytes(damaged)
        with pytest.raises(CaptionerError, match=r"xe\.safetensors: damaged"):
            Predictor.load(run, stage="xe")


def test_ensembles_need_one_vocabulary_and_one_extractor(trained, data, tmp_path):
    assert evaluate([trained, trained]).captions == evaluate(trained).captions
    assert evaluate([trained, train_tiny(*data, tmp_path / "lbpf", "lbpf").run]).captions
    with pytest.raises(CaptionerError, match="vocabulary differs"):
        Predictor.load([trained, train_tiny(*data, tmp_path / "few", data__min_word_count=9).run])
    other = make_data(tmp_path / "other", identity={"imported": "else"})
    with pytest.raises(CaptionerError, match="extractor differs"):
        Predictor.load([trained, train_tiny(*other, tmp_path / "else").run])
    with pytest.raises(CaptionerError, match="from another extractor"):
        evaluate(trained, features=other[0])


def test_a_sweep_finds_and_saves_the_best_lookahead(tmp_path):
    run = make_run(tmp_path, "lbpf", xe__epochs=15, decode__lookahead=0.7)
    results = sweep(run, {"decode.lookahead": ["50", "0", "0.5"]}, save=True)
    scores = [found.scores.overall["CIDEr"] for _, found in results]
    assert scores[0] == max(scores) > min(scores)
    chosen = evaluate(run)
    assert chosen.record["decode"]["lookahead"] == results[0][0]["lookahead"] != 0.7
    assert chosen.scores.overall["CIDEr"] == scores[0]
    assert len(run_command("sweep", "--run", run).stdout.splitlines()) == 1 + 6


def test_sampling_with_consensus_is_repeatable(trained):
    changes = {"ranking": "consensus", "method": "sample", "samples": 8}
    assert (
        evaluate(trained, settings=changes).captions == evaluate(trained, settings=changes).captions
    )
    assert Run(trained).cider.images == 24


@pytest.mark.parametrize(
    "options",
    [
        {"precision": "bfloat16", "device": "cpu"},
        *(
            pytest.param({"precision": name, "device": "cuda"}, marks=pytest.mark.gpu)
            for name in ("auto", "float16")
        ),
    ],
    ids=str,
)
def test_mixed_precision_learns(data, tmp_path, options):
    changes = {"xe__epochs": 8, "scst__epochs": 1, "runtime__precision": options["precision"]}
    result = train_tiny(*data, tmp_path / "run", options={"device": options["device"]}, **changes)
    assert result.stages["scst"]["scores"]["CIDEr"] > 2
