"""What the papers' recipes cost in kernel launches, which do not depend on the width."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from captioner.decoding.generation import generate
from captioner.decoding.search import Search
from captioner.models import Sizes
from captioner.recipes import load_recipe
from captioner.training.objectives.cross_entropy import CrossEntropy
from captioner.training.process_group import ProcessGroup
from captioner.training.updater import Updater
from extract.base.settings import with_changes
from extract.store import ViewInfo
from tests.support.models import END, FEATURE_WIDTH, random_features
from tests.support.objectives import self_critical_on

WORDS, LONGEST = 40, 16
_random = np.random.default_rng(0)
CAPTIONS = {
    str(image): [
        tuple(_random.integers(2, WORDS, length).tolist())
        for length in (LONGEST, *_random.integers(7, LONGEST, 4))
    ]
    for image in range(64)
}


def paper_model(name, device):
    recipe = load_recipe(name, "paper")
    narrow = {"model.width": 16} | ({"model.attention_width": 8} if name == "lbpf" else {})
    settings = with_changes(recipe.settings, narrow)
    torch.manual_seed(0)
    sizes = Sizes(WORDS, dict.fromkeys(("grid", "regions"), ViewInfo(FEATURE_WIDTH, "float32", {})))
    return replace(recipe, settings=settings).new_model(sizes).to(device), settings


def batch_of(images, device):
    return list(CAPTIONS)[:images], random_features(
        [10 + n % 9 for n in range(images)], None, device
    )


@pytest.fixture(autouse=True)
def sentences_end_as_real_ones_do(standin, monkeypatch):
    """An untrained model's would not. Each image's get 7 to 16 words."""
    plain = Search.next_log_probs

    def next_log_probs(search, *arguments):
        log_probs = plain(search, *arguments)
        with standin.paused():
            ending = search.position >= LONGEST - search.state.rows.group % 10
            log_probs.masked_fill_(ending[:, None], -math.inf)
            log_probs[:, END] = torch.where(ending, 0, -math.inf)
        return log_probs

    monkeypatch.setattr(Search, "next_log_probs", next_log_probs)


@pytest.mark.parametrize(
    ("name", "stage", "most", "most_waits"),
    [
        ("bitmulv", "xe", 1000, 0),
        ("bitmulv", "scst", 4500, 6),
        ("lbpf", "xe", 1800, 0),
        ("lbpf", "scst", 3000, 6),
    ],
)
def test_a_training_step(name, stage, most, most_waits, standin):
    model, settings = paper_model(name, standin.device)
    updater = Updater(model, getattr(settings, stage), "auto", ProcessGroup(standin.device))
    first = CrossEntropy(settings.xe, {"0": [(2,)]})
    updater.step(first, [batch_of(1, standin.device)], 0, 1e-4)  # makes Adam's moments
    objective = CrossEntropy(settings.xe, CAPTIONS)
    if stage == "scst":
        words = [f"w{n}" for n in range(WORDS - 2)]
        objective = self_critical_on(words, CAPTIONS, settings.scst, settings.data.max_words)
    standin.clear()
    batch = batch_of(getattr(settings, stage).batch_size, standin.device)
    loss, _ = updater.step(objective, [batch], 0, 1e-4)
    assert standin.launches.total() <= most
    assert standin.waits.total() <= most_waits
    assert standin.dtypes["_log_softmax"] == {torch.float32}
    assert loss.isfinite()


def test_a_beam_search_in_both_directions(standin):
    model, settings = paper_model("bitmulv", standin.device)
    standin.clear()
    found = generate([model.eval()], batch_of(50, standin.device)[1], settings.decode)
    assert standin.launches.total() <= 3000
    assert standin.waits.total() <= 6
    assert standin.launches["_log_softmax"] == settings.decode.max_words + 1  # every step ran
    assert [len(found[n][0].ids) for n in (0, 9)] == [16, 7]
