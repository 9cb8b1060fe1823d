"""A training run from start to end: check, and then each stage in turn."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from captioner.data.caption_files import Columns
from captioner.metrics.scoring import FEW_IMAGES_FOR_CIDER
from captioner.models import CaptionModel
from captioner.recipes.settings import (
    CAPTIONS,
    PretrainingSettings,
    SelfCriticalSettings,
    TeacherForcingSettings,
)
from captioner.runs import Run
from captioner.text.codec import WORDS
from captioner.training import preparation, validation
from captioner.training.calibration import initial_model
from captioner.training.cross_entropy import CrossEntropy
from captioner.training.dataset import TrainingSet
from captioner.training.log import Callback
from captioner.training.loop import StageLoop
from captioner.training.loss import Objective
from captioner.training.pretraining import OwnObjective
from captioner.training.process_group import ProcessGroup, deferred_signals, join_process_group
from captioner.training.request import resolve_request
from captioner.training.scene_graphs import kept_graphs
from captioner.training.self_critical import Reward, SelfCritical
from captioner.training.validation import Judge
from extract.base.errors import SettingsError
from extract.base.memory import explaining_memory
from extract.base.outputs import claim_output
from extract.base.paths import PathLike
from extract.base.progress import activity

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingResult:
    run: Path
    best_stage: str
    stages: dict[str, dict[str, Any]]  # the step, epoch and validation scores of each one's best


def train(
    features: PathLike,
    captions: PathLike,
    out: PathLike,
    *,
    model: PathLike | None = None,
    size: str | None = None,
    config: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
    val_captions: PathLike | None = None,
    test_captions: PathLike | None = None,
    glove: PathLike | None = None,
    init: PathLike | None = None,
    init_stage: str | None = None,
    device: str = "auto",
    image_column: str | None = None,
    caption_column: str | None = None,
    text: PathLike | None = None,
    relations: PathLike | None = None,
    graphs: PathLike | None = None,
    callbacks: Sequence[Callback] = (),
) -> TrainingResult:
    """Train into the folder `out`, or resume there. Under torchrun, call it in every process.

    `model` is a name, a model's .py file or a recipe's .toml file. It and `size` default to those
    of the run `init`, and otherwise to BiTMulV at the paper's size. `text` is a file of
    sentences without images, to learn from as well. `relations` and `graphs` are for models that
    read those. Each of `callbacks` is given every `TrainingEvent`, in the first process alone.
    """
    if glove and init:
        raise SettingsError("--init brings its own words and vectors; drop --glove")
    if init_stage and not init:
        raise SettingsError(
            "--stage chooses among the weights of --init, which is not given; "
            "to train by cross-entropy alone, pass --set scst.epochs=0"
        )
    out = Path(out)
    inputs = {"features": features, "captions": captions, "val": val_captions}
    inputs |= {"test": test_captions, "glove": glove, "init": init, "text": text}
    inputs |= {"relations": relations, "graphs": graphs}
    request = resolve_request(
        out,
        inputs,
        model=model,
        size=size,
        config=config,
        changes=settings or {},
        columns=Columns(image_column, caption_column),
    )
    preparation.check_folder(out)
    claim = claim_output(out, kind="folder", inputs=[*request.inputs.values(), config])
    with join_process_group(device) as group, ExitStack() as stack:
        with explaining_memory(f"{captions} has too many captions for this machine"):
            dataset = TrainingSet(
                request.inputs, request.recipe.settings, request.columns, request.codec_version
            )
            group.by_leader(lambda: stack.enter_context(claim))
            group.by_leader(lambda: preparation.open_or_create(request, dataset))
        run = Run(out, model_file=request.model_file)
        advice = "resume with a higher xe.accumulation or scst.accumulation, or lower model.width"
        if crowding := dataset.crowding():
            logger.warning("%s, which needs much memory", crowding)
            advice = f"{crowding}; keep fewer of them"
        with deferred_signals(group), torch.random.fork_rng(devices=[]), explaining_memory(advice):
            _train_stages(run, dataset, group, request.base, init_stage, callbacks)
    return TrainingResult(out, run.choose_stage(), {str(k): v for k, v in run.stages().items()})


def _train_stages(
    run: Run,
    dataset: TrainingSet,
    group: ProcessGroup,
    base: Run | None,
    base_stage: str | None,
    callbacks: Sequence[Callback],
) -> None:
    settings = run.settings
    too_large = f"the model does not fit; lower model.width, which is {settings.model.width}"
    with activity("Building the model"), explaining_memory(too_large):
        model = initial_model(run, dataset, base, base_stage).to(group.device)
    logger.info(
        "%s, %s parameters, on %s: %d training and %d validation images, %d %s",
        run.record.model,
        f"{sum(parameter.numel() for parameter in model.parameters()):,}",
        group.device if group.size == 1 else f"{group.size} x {group.device.type}",
        *(len(dataset.keys), len(dataset.validation), len(run.vocabulary.words)),
        "words" if settings.data.codec == WORDS else "subwords",
    )
    if len(dataset.validation) < FEW_IMAGES_FOR_CIDER:
        logger.warning("with so few validation images, CIDEr-D is a poor guide to the best weights")
    if settings.decode.direction not in ("all", *model.directions):
        raise SettingsError(
            f"decode.direction: this model has no {settings.decode.direction} decoder"
        )
    previous = None
    for stage in settings.stages:
        with activity(f"Preparing the stage {stage}"):
            if previous:
                model = run.load_model(previous, group.device)
            objective, judge = _objective(run, stage, model, dataset, group)
            loop = StageLoop(run, stage, model, objective, judge, dataset, group, callbacks)
        loop.run()
        del loop  # and its optimiser's memory
        previous = stage


def _objective(
    run: Run, stage: str, model: CaptionModel, dataset: TrainingSet, group: ProcessGroup
) -> tuple[Objective, Judge]:
    settings, decode = run.settings.stages[stage], run.settings.decode
    judge: Judge = partial(validation.by_captions, run, stage, dataset, group)
    if isinstance(settings, SelfCriticalSettings):
        reward = Reward(dataset.references(run.lexicon), run.cider)
        parts = run.lexicon, decode.max_words, decode.capture, run.as_words
        return SelfCritical(settings, reward, *parts), judge
    assert isinstance(settings, TeacherForcingSettings)
    sentences = dataset.sentences(run.codec)
    if not isinstance(settings, PretrainingSettings) or settings.loss == CAPTIONS:
        return CrossEntropy(settings, sentences), judge
    if model.own_losses[settings.loss].reads_graphs:
        graphs = kept_graphs(run, dataset)
        return OwnObjective(settings.loss, sentences, graphs), validation.keeping_the_last
    held_out = OwnObjective(settings.loss, dataset.validation_sentences(run.codec))
    size = max(1, settings.batch_size // (settings.accumulation * group.size))
    judge = partial(validation.by_loss, held_out, size, run, dataset, group)
    return OwnObjective(settings.loss, sentences), judge
