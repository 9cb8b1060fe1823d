"""What lets a small model learn in a few epochs."""

import pytest
import torch
from torch.testing import assert_close

from captioner.data.features import load_batches
from captioner.models.layers.embedding import WordScores
from captioner.models.preprocessing import Standardiser, without_some_cells
from captioner.runs import Run
from captioner.training.setup.first_weights import first_model
from tests.support.models import CPU, END, build, random_features
from tests.support.tiny import dataset_of, make_run


def test_standardising_keeps_signs_forgets_scale_and_leaves_its_input_alone():
    rows = torch.tensor([[9.0, -16.0], [900.0, -1600.0], [0.0, 0.0]])
    before = rows.clone()
    expected = torch.tensor([[0.6, -0.8], [0.6, -0.8], [0, 0]]) * 2**0.5
    assert_close(Standardiser(2)(rows), expected)
    assert_close(rows, before)


@pytest.mark.parametrize("model", ["bitmulv", "lbpf"])
def test_a_new_model_starts_from_the_training_split_s_statistics(model, tmp_path):
    run = Run(make_run(tmp_path, model, xe__epochs=1))
    run.state_path("xe").unlink()
    dataset = dataset_of(run)
    new = first_model(run, dataset, dataset.store, None, None)
    [features] = load_batches(dataset.store, [dataset.keys], new.views, CPU)
    for view in new.views:
        assert new.standardisers[view](features[view].rows).mean(0).abs().max() < 1e-5
        assert_close(run.load_model("xe").standardisers[view].mean, new.standardisers[view].mean)
    heads = [module for module in new.modules() if isinstance(module, WordScores)]
    assert len(heads) == 2
    [runs, grass] = run.vocabulary.encode(["runs", "grass"])
    for head in heads:  # 36 sentences end and say "runs"; 12 say "grass". One is added to each.
        prior = head.bias.exp()
        assert_close(prior[[END, runs]] / prior[grass], torch.tensor([37 / 13] * 2))


def test_cells_are_left_out_of_their_own_image_and_only_in_training():
    grid = random_features()["grid"]
    kept = without_some_cells(grid, 0.4).padded()
    for cells, whole in zip(kept, grid.padded(), strict=True):
        assert len(cells.unique(dim=0)) == 29
        assert (cells[:, None] == whole).all(2).any(1).all()
    model = build("bitmulv", views="grid", grid_dropout=0.4)
    assert model.eval()({"grid": grid}).packing.slots == 49
    assert model.train()({"grid": grid}).packing.slots == 29


def test_an_orthogonal_start_lets_the_grid_through():
    def effect_of_the_grid(orthogonal):
        model = build("bitmulv", orthogonal_start=orthogonal)
        features = random_features()
        shifted = features["grid"].with_rows(features["grid"].rows + 2)
        return (model(features).rows - model(features | {"grid": shifted}).rows).std()

    assert effect_of_the_grid(True) > 5 * effect_of_the_grid(False)
