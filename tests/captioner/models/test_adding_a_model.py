import re
import shutil
import sys
from pathlib import Path

from captioner import models, recipes
from captioner.evaluation import evaluate
from tests.support.tiny import make_run


def test_the_manuals_example_trains_and_decodes(tmp_path, monkeypatch):
    manual = (Path(__file__).parents[3] / "docs" / "models.md").read_text()
    source, recipe = re.findall(r"```(?:python|toml)\n(.*?)```", manual, re.DOTALL)
    (tmp_path / "mine.py").write_text(source)
    (tmp_path / "mine.toml").write_text(recipe)
    shutil.copy(Path(recipes.__file__).with_name("_small.toml"), tmp_path)
    monkeypatch.setattr(models, "__path__", [*models.__path__, str(tmp_path)])
    monkeypatch.setattr(recipes, "files", lambda package: tmp_path)
    try:
        run = make_run(tmp_path, "mine", xe__epochs=15, scst__epochs=1)
        assert evaluate(run, stage="scst").scores.overall["CIDEr"] > 3
    finally:
        sys.modules.pop("captioner.models.mine", None)
