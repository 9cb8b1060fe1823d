import re
from dataclasses import dataclass
from pathlib import Path

import pytest

from captioner.models import ModelSettings
from captioner.recipes import load_recipe, model_names
from extract.base.errors import SettingsError
from extract.base.settings import flatten, parse_assignments, read_settings_file, with_changes
from tests.support.models import FROM_SCRATCH

SETTINGS = load_recipe("bitmulv", "paper").settings
FILE = '# réglages\nseed = 3\n[xe]\nlearning_rate = 1\n[model]\nviews = "grid"\n'


def test_text_takes_each_fields_type():
    texts = ["xe.epochs=3", "xe.decay = 5e-1", "model.feature_norm=True", "decode.ranking=joint"]
    new = with_changes(SETTINGS, parse_assignments(texts))
    assert (new.xe.epochs, new.xe.decay, new.model.feature_norm) == (3, 0.5, True)
    assert (new.decode.ranking, new.scst) == ("joint", SETTINGS.scst)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"xe.epoch": 1}, "did you mean 'xe.epochs'"),
        ({"epochs": 1}, "did you mean 'xe.epochs' or 'scst.epochs'"),
        ({"xe": 1}, "unknown setting 'xe'"),
        ({"xe.epochs": "1.5"}, "must be a whole number"),
        ({"xe.epochs": True}, "must be a whole number"),
        ({"xe.decay": "nan"}, "must be a number"),
        ({"xe.batch_size": 0}, "xe.batch_size must be at least 1"),
        ({"model.heads": 7}, "model.heads must divide the width"),
        ({"model.heads": 0}, "model.heads must be at least 1"),
        ({"model.width": 0}, "model.width must be at least 1"),
        ({"model.feature_dropout": 1}, "model.feature_dropout must be at least 0 and under 1"),
        ({"decode.method": "all"}, "choose from beam, greedy, sample"),
        ({"model.views": "a,b,c"}, "model.views names 3 views, and this model reads at most 2"),
        ({"model.views": "a,a"}, "none twice"),
        ({"model.views": []}, "at least one"),
        ({"model.views": ["a", 1]}, "an item of model.views is 1, but must be text"),
        ({"model.views": "train"}, "no layer can be called train"),
        ({"xe.epochs": [1, 2]}, "must be a whole number"),
        ({"seed": "9" * 5000}, r"seed is '9{59}\.\.\., but must"),
        ({"seed": 2**64}, "far too large"),
        ({"seed": 16**5000}, "thousands of digits"),
        ({"xe.decay": 10**400}, "must be a number"),
    ],
)
def test_wrong_settings(changes, message):
    with pytest.raises(SettingsError, match=message):
        with_changes(SETTINGS, changes)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_as_people_save_them(tmp_path, encoding, newline):
    (tmp_path / "my.toml").write_bytes(FILE.replace("\n", newline).encode(encoding))
    new = with_changes(SETTINGS, read_settings_file(tmp_path / "my.toml"))
    assert (new.seed, new.xe.learning_rate, new.model.views) == (3, 1.0, "grid")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed = 1\n[xe\n", "line 2"),
        ("a = " + "[" * 5000, "deeply"),
        ("a." * 3000 + "b = 1", "deeply"),
        ("seed = " + "9" * 5000, "far too long"),
    ],
    ids=range(4),
)
def test_broken_files(tmp_path, text, message):
    (tmp_path / "my.toml").write_text(text)
    with pytest.raises(SettingsError, match=f"my.toml: .*{message}"):
        read_settings_file(tmp_path / "my.toml")


@pytest.mark.parametrize("model", FROM_SCRATCH)
def test_paper_recipes_keep_the_papers_decoding(model):
    decode = load_recipe(model, "paper").settings.decode
    assert (decode.ranking, decode.length_penalty, decode.normalise_lookahead) == (
        "total",
        0,
        False,
    )


def test_lists_come_from_toml_and_from_text(tmp_path):
    @dataclass(frozen=True)
    class Layers:
        widths: tuple[int, ...] = (1,)
        names: tuple[str, ...] = ("a",)

    (tmp_path / "my.toml").write_text('widths = [8, 4]\nnames = ["x,y"]')
    assert with_changes(Layers(), read_settings_file(tmp_path / "my.toml")) == Layers(
        (8, 4), ("x,y",)
    )
    assert with_changes(Layers(), {"widths": "8, 4", "names": ""}) == Layers((8, 4), ())
    assert with_changes(Layers(), {"widths": 8, "names": "x"}) == Layers((8,), ("x",))


@pytest.mark.parametrize(
    ("given", "views", "names"),
    [
        ("both", "both", ("regions", "grid")),
        ("siglip", "siglip", ("siglip",)),
        (["siglip"], "siglip", ("siglip",)),
        ("siglip,resnet", ("siglip", "resnet"), ("siglip", "resnet")),
    ],
)
def test_views_are_one_name_or_a_list(given, views, names):
    model = with_changes(SETTINGS, {"model.views": given}).model
    assert (model.views, model.view_names) == (views, names)


def test_a_setting_is_checked_by_its_type_and_not_by_its_name():
    @dataclass(frozen=True, kw_only=True)
    class Mine(ModelSettings):
        width: int = 10
        heads: int = 3
        extra_layers: int = 0
        word_dropout: bool = True

    assert with_changes(Mine(), {"extra_layers": -1}).extra_layers == -1
    with pytest.raises(SettingsError, match="width must be at least 1"):
        with_changes(Mine(), {"width": 0})


@pytest.mark.parametrize("model", model_names())
def test_the_manual_explains_every_setting(model):
    docs = Path(__file__).parents[2] / "docs"
    manual = (docs / "reference/settings.md").read_text("utf-8").replace("STAGE.", "")
    named = set(re.findall(r"\| `([\w.]+)` \|", manual))
    named |= {name.replace("pretrain.NAME", "xe") for name in named}
    keys = [
        re.sub(r"pretrain\.\w+", "xe", k) for k in flatten(load_recipe(model, "paper").settings)
    ]
    assert [key for key in keys if not {key, key.rpartition(".")[2]} & named] == []
