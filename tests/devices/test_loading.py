"""Reading features for a card that is not the first."""

import threading

import torch

from captioner.data.features import load_batches
from extract.store import FeatureStore
from tests.support.tiny import make_data


def test_a_loaders_threads_choose_their_card_before_they_pin_memory(tmp_path, standin, monkeypatch):
    store, card, pinned_on = FeatureStore(make_data(tmp_path)[0]), threading.local(), []
    empty = torch.empty

    def watched(*arguments, **options):
        if options.get("pin_memory"):
            pinned_on.append(getattr(card, "index", 0))
        return empty(*arguments, **options)

    monkeypatch.setattr(torch, "empty", watched)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: setattr(card, "index", index))
    assert len([*load_batches(store, [["000.jpg"]] * 5, ["grid"], torch.device("cuda"))]) == 5
    assert set(pinned_on) == {3}
