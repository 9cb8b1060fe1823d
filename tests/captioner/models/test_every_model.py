"""What holds for every model. A new recipe is picked up here by itself."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from captioner.checks import check_model
from captioner.data.packing import Sentences
from captioner.decoding.generation import generate
from captioner.decoding.settings import DecodeSettings
from captioner.runs import Run
from captioner.runs.tensors import read_tensors, write_tensors
from captioner.text.vocabulary import Vocabulary
from captioner.training.objectives.loss import BatchLoss, MicroBatch, count_terms
from pipelines.scoring.evaluation import evaluate
from tests.support.models import AS_PUBLISHED, FROM_SCRATCH, VARIANTS, build, random_features
from tests.support.tiny import make_run

CAPTIONS = [[(2, 3, 4), (5,)], [(6, 7, 8, 9, 10, 2)], [(3, 3), (4, 5, 6, 7), (8, 2, 9)]]


@pytest.fixture(params=VARIANTS)
def model(request):
    name, changes = VARIANTS[request.param]
    return build(name, sharpen=2, **changes)


def loss_of(model, features, captions):
    batch = MicroBatch(
        features,
        {name: Sentences.of(captions, Vocabulary.special, name) for name in model.directions},
    )
    return BatchLoss(model)(batch, count_terms(model, [batch]))


@pytest.mark.parametrize("variant", VARIANTS)
def test_it_passes_the_checks_that_outside_models_are_offered(variant):
    name, changes = VARIANTS[variant]
    check_model(name, settings={"model": {"width": 16, **AS_PUBLISHED, **changes}})


def test_linear_layers_do_no_work_on_padding(model):
    def linear_flops(images):
        with FlopCounterMode(display=False) as counter:
            loss_of(model, random_features(keep=images), [CAPTIONS[n] for n in images])
        counts = counter.get_flop_counts()
        # Additive attention's one-column score does run over the padded regions.
        padded = sum(sum(ops.values()) for name, ops in counts.items() if name.endswith(".score"))
        return (
            sum(n for op, n in counts["Global"].items() if str(op) in ("aten.addmm", "aten.mm"))
            - padded
        )

    assert linear_flops([0, 1, 2]) == sum(linear_flops([n]) for n in range(3)) > 0


@pytest.mark.parametrize(
    "name",
    [
        n if n in ("bitmulv", "lbpf") else pytest.param(n, marks=pytest.mark.slow)
        for n in FROM_SCRATCH
    ],
)
def test_a_tiny_set_is_memorised_and_survives_saving(name, tmp_path):
    run = make_run(
        tmp_path,
        name,
        xe__epochs=25,
        xe__learning_rate=8e-3,
        model__width=64,
        xe__batch_size=4,
        model__dropout=0,
        model__views="both" if name == "rfnet" else "regions",
        decode__normalise_lookahead=True,
    )
    while_training = Run(run).stages()["xe"]["scores"]
    reloaded = evaluate(run, "val", device="cpu").scores.overall
    assert reloaded == {key: while_training[key] for key in reloaded}
    # The last weights: on six images, a stammer can be what validates best.
    state, _ = read_tensors(Run(run).state_path("xe"))
    last = {k.removeprefix("model/"): v for k, v in state.items() if k.startswith("model/")}
    write_tensors(Run(run).weights_path("xe"), last, {"scores": while_training})
    learned = evaluate(run, "train", device="cpu")
    for image, caption in learned.captions.items():
        assert caption in learned.references[image]


@pytest.mark.gpu
def test_a_gpu_gives_the_same_captions(model):
    settings, cuda = DecodeSettings(max_words=6, ranking="joint"), torch.device("cuda")
    on_cpu = generate([model], random_features(), settings)
    on_gpu = generate([model.to(cuda)], random_features(device=cuda), settings)
    assert [found[0].ids for found in on_gpu] == [found[0].ids for found in on_cpu]
