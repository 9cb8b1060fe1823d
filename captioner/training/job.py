"""A training run from start to end: the request, its plan, and then each stage in turn."""

import logging
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from captioner.data.caption_files import Columns
from captioner.evaluation.predictor import Predictor
from captioner.metrics.scoring import FEW_IMAGES_FOR_CIDER
from captioner.models import CaptionModel
from captioner.recipes import OWN
from captioner.recipes.settings import SelfCriticalSettings, TeacherForcingSettings
from captioner.runs import Run
from captioner.runs.tensors import write_tensors
from captioner.stages import Stage
from captioner.training.log import Callback
from captioner.training.loop import StageLoop
from captioner.training.objectives.anchored import Anchored
from captioner.training.objectives.cross_entropy import CrossEntropy
from captioner.training.objectives.loss import Objective
from captioner.training.objectives.self_critical import SelfCritical
from captioner.training.process_group import deferred_signals, join_process_group
from captioner.training.rehearsal import KEY, SHOWN, Rehearsal, Rehearsing
from captioner.training.rewards import RewardMix
from captioner.training.setup.first_weights import first_model
from captioner.training.setup.plan import Plan, open_plan
from captioner.training.setup.request import Request, resolve_request
from captioner.training.validation import validation_metrics
from extract.base.memory import explaining_memory
from extract.base.paths import PathLike
from extract.base.progress import activity

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingResult:
    run: Path
    best_stage: str
    stages: dict[str, dict[str, Any]]  # the step, epoch and validation scores of each one's best
    changes: Sequence[tuple[str, str, str]] = ()  # a picture, and its caption before and after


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
    of the run `init` (but `own` for one that is bundled or rehearses), and otherwise to BiTMulV at
    the paper's size. `text` is a file of sentences without images, to learn from as well.
    `relations` and `graphs` are for models that read those. Each of `callbacks` is given every
    `TrainingEvent`, in the first process alone.
    """
    inputs = {"features": features, "captions": captions, "val": val_captions}
    inputs |= {"test": test_captions, "glove": glove, "init": init, "text": text}
    inputs |= {"relations": relations, "graphs": graphs}
    columns = Columns(image_column, caption_column)
    request = resolve_request(Path(out), inputs, columns, model, size, config, settings, init_stage)
    advice = "resume with a higher xe.accumulation or scst.accumulation, or lower model.width"
    with (
        join_process_group(device) as group,
        open_plan(request, group, config) as plan,
        deferred_signals(group),
        torch.random.fork_rng(devices=[]),
        explaining_memory(advice),
    ):
        _train_stages(request, plan, callbacks)
        changes = _before_and_after(request, plan) if group.rank == 0 else []
    stages = {str(name): best for name, best in plan.run.stages().items()}
    return TrainingResult(request.out, plan.run.choose_stage(), stages, changes)


def _before_and_after(request: Request, plan: Plan) -> list[tuple[str, str, str]]:
    """Of some of the user's pictures, and some that the run of --init keeps."""
    base, run, images = request.base, plan.run, plan.dataset.validation
    if not base or run.record.size != OWN or base.record.views.keys() != run.record.views.keys():
        return []
    if base.path == run.path.absolute():  # It stands in for a run that is gone.
        return []
    kept = plan.dataset.rehearsal if plan.dataset.corpus.rehearsed else Rehearsal.read(base.path)
    names = {key: images[key].name for key in [*images][:: -(-len(images) // SHOWN)]}
    names |= {f"{KEY}{n}": "an ordinary picture" for n in range(len(kept.captions[:SHOWN]))}

    def captions(writer: Run, stage: Stage) -> list[str]:
        model = writer.load_model(stage, plan.group.device)
        predictor = Predictor([writer], [model], writer.decoding(stage))
        found = predictor.caption_stored(Rehearsing(plan.records, kept), [*names], SHOWN)
        return [predictor.text(candidates[0]) for candidates in found]

    before = captions(base, base.choose_stage(request.base_stage))
    return [*zip(names.values(), before, captions(run, run.choose_stage()), strict=True)]


def _train_stages(request: Request, plan: Plan, callbacks: Sequence[Callback]) -> None:
    run, dataset, group = plan.run, plan.dataset, plan.group
    validation_metrics(run.settings)
    mix = RewardMix(run, group.device) if run.settings.scst.epochs else None
    too_large = f"the model does not fit; lower model.width, which is {run.settings.model.width}"
    with activity("Building the model"), explaining_memory(too_large):
        model = first_model(run, dataset, plan.records, request.base, request.base_stage)
        model.to(group.device)
    held_out = len(dataset.validation) * dataset.holds_out
    logger.info(
        "%s, %s parameters, on %s: %d training and %d validation images, %d %s",
        run.record.model,
        f"{sum(parameter.numel() for parameter in model.parameters()):,}",
        group.device if group.size == 1 else f"{group.size} x {group.device.type}",
        *(len(dataset.keys), held_out, len(run.vocabulary.words), run.codec.unit),
    )
    if 0 < held_out < FEW_IMAGES_FOR_CIDER:
        logger.warning("with so few validation images, CIDEr-D is a poor guide to the best weights")
    previous = None
    for stage in run.settings.stages:
        with activity(f"Preparing the stage {stage}"):
            if previous:
                model = run.load_model(previous, group.device)
            loop = StageLoop(
                plan, stage, model, stage_objective(plan, stage, model, mix), callbacks
            )
        loop.run()
        del loop  # and its optimiser's memory
        previous = stage


def stage_objective(
    plan: Plan, stage: str, model: CaptionModel, mix: RewardMix | None
) -> Objective:
    run, name, objective = plan.run, f"{stage}.start", _plain_objective(plan, stage, model, mix)
    if not (weight := run.settings.stages[stage].drift_penalty):
        return objective
    if not run.state_path(stage).exists():  # Once resumed, it has nothing else to make them from.
        weights = model.saved_weights()
        plan.group.by_leader(lambda: write_tensors(run.weights_path(name), weights, {}))
    return Anchored(objective, run.load_model(name, plan.group.device), weight)


def _plain_objective(
    plan: Plan, stage: str, model: CaptionModel, mix: RewardMix | None
) -> Objective:
    run, corpus, settings = plan.run, plan.dataset.corpus, plan.run.settings.stages[stage]
    if mix and isinstance(settings, SelfCriticalSettings):
        reward = mix.against(corpus)
        return SelfCritical(settings, run.settings.decode, reward, run.lexicon, corpus.texts)
    assert isinstance(settings, TeacherForcingSettings)
    reads_graphs = settings.own_loss and model.own_losses[settings.own_loss].reads_graphs
    graphs = plan.dataset.side_inputs.graphs(run) if reads_graphs else None
    named = corpus.named_targets(run.codec) if run.names and not settings.own_loss else None
    kept: Any = {k: [tuple(run.codec.encode(t)) for t in v] for k, v in corpus.rehearsed.items()}
    own: Any = corpus.by_key(corpus.targets(run.codec))
    return CrossEntropy(settings, ChainMap(kept, own), graphs, named)
