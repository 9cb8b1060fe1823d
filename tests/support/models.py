"""Untrained models and random batches."""

import numpy as np
import torch

from captioner.data.features import RelatedRecord, stack_records, to_device
from captioner.data.packing import Sentences
from captioner.decoding.ensemble import SearchState, encode
from captioner.models import Sizes, architecture
from captioner.models.fast import speed_up
from captioner.models.interface import StepOptions
from captioner.recipes import load_recipe, model_names
from captioner.text.vocabulary import Vocabulary, oriented
from extract.base.settings import with_changes
from extract.store import ViewInfo, ViewRecord

END, UNKNOWN = Vocabulary.special.end, Vocabulary.special.unknown
CPU = torch.device("cpu")
FEATURE_WIDTH = 10
AS_PUBLISHED = {"standardise": False, "feature_norm": False}

VIEWS = {
    "regions": ViewInfo(FEATURE_WIDTH, "float32", {}, kind="regions"),
    "grid": ViewInfo(FEATURE_WIDTH, "float32", {}, kind="grid", shape=(7, 7)),
}


def usual_views(name):
    return "both" if name in ("bitmulv", "rfnet") else "regions"


FROM_SCRATCH = [name for name in model_names() if name != "prefix"]  # which has tests of its own
# Every such model, and each of BiTMulV's ablations.
VARIANTS = {n: (n, {"views": usual_views(n)}) for n in FROM_SCRATCH if n != "bitmulv"} | {
    f"bitmulv-{views}-{directions}": ("bitmulv", {"views": views, "directions": directions})
    for views in ("grid", "regions", "both")
    for directions in (1, 2)
}
VARIANTS["bitmulv-feed-forward"] = ("bitmulv", {"feed_forward": 24, "feature_norm": True})
VARIANTS["lbpf-grid"] = ("lbpf", {"views": "grid", "standardise": True, "feature_norm": True})
VARIANTS["gcn-lstm-semantic"] = ("gcn-lstm", {"graph": "semantic", "project": False})
VARIANTS["gcn-lstm-grid"] = ("gcn-lstm", {"views": "grid", "mean_messages": False})
VARIANTS["transformer-pf"] = ("transformer", {"views": "regions", "predict_forward": True})
VARIANTS["bitmulv-pf-plain"] = ("bitmulv", {"predict_forward": True, "second_head": "plain"})


def build(
    name, vocabulary=11, seed=0, sharpen=1.0, special=Vocabulary.special, plain=False, **changes
):
    """`sharpen` scales the matrices, so that an untrained model has opinions."""
    recipe = load_recipe(name, "small")
    changes = {"views": "both"} | changes if name == "rfnet" else changes
    settings = with_changes(recipe.settings.model, {"width": 16, **AS_PUBLISHED, **changes})
    torch.manual_seed(seed)
    sizes = Sizes(vocabulary, VIEWS, special=special)
    model = architecture(recipe.architecture).Model(settings, sizes).eval()
    for parameter in model.parameters():
        if parameter.ndim > 1:
            parameter.data *= sharpen
    return model if plain else speed_up(model)


def random_features(region_counts=(3, 7, 1), keep=None, device=CPU):
    """`keep` picks some of the images, which are the same as in the whole batch."""
    generator = np.random.default_rng(0)
    counts = {"regions": region_counts, "grid": [49] * len(region_counts)}
    arrays = {
        view: [generator.normal(size=(n, FEATURE_WIDTH)).astype(np.float32) for n in sizes]
        for view, sizes in counts.items()
    }
    if keep is not None:
        arrays = {view: [images[n] for n in keep] for view, images in arrays.items()}
    records = {"regions": [*map(with_boxes, arrays["regions"])]}
    records["grid"] = [ViewRecord("", rows) for rows in arrays["grid"]]
    return to_device(stack_records(records, VIEWS), device)


def with_boxes(rows):
    """And with relations: each region has one to the next."""
    corners = np.sort(abs(rows[:, :4]).reshape(-1, 2, 2) * 20, axis=1).reshape(-1, 4)
    edges = np.arange(len(rows) - 1)[:, None] + [0, 1, 1]
    return RelatedRecord("", rows, corners, width=64, height=48, edges=edges)


def teacher_forced(model, features, captions, direction="forward"):
    """Log-probabilities [tokens, vocabulary]."""
    decoder = model.directions[direction]
    context = decoder.prepare(model(features))
    return decoder(context, Sentences.of(captions, model.special, direction)).logits.log_softmax(-1)


@torch.no_grad()
def stepwise(models, features, words, direction="forward", **options):
    """Log-probabilities [len(words) + 1, vocabulary] for one image, one step at a time."""
    search = SearchState(encode(models, features)[direction], 1, StepOptions(**options))
    alive = torch.ones(1, 1, dtype=torch.bool)
    tokens = (models[0].special.start, *oriented(words, direction))
    return torch.cat([search.advance(torch.tensor([[token]]), alive) for token in tokens])
