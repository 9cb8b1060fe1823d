"""The training loop, for every stage.

Data order, dropout and sampling are all seeded from the step, so weights, optimiser moments and
a few counters are the whole state, and a resumed run repeats an undisturbed one bit for bit.
"""

import logging
import math
import time
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, field
from itertools import tee
from statistics import fmean
from typing import NoReturn

import numpy as np
import torch

from captioner.data.features import load_batches
from captioner.devices import seed_generators
from captioner.models import CaptionModel
from captioner.runs.tensors import write_tensors
from captioner.stages import STAGES
from captioner.training.imagined import Draw, ImaginedFeatures
from captioner.training.log import Callback, EventKind, TrainingEvent, open_log
from captioner.training.objectives.loss import Objective
from captioner.training.process_group import add_up
from captioner.training.schedules import Epochs, learning_rate, validation_due
from captioner.training.setup.first_weights import token_axes
from captioner.training.setup.plan import Plan
from captioner.training.updater import Pieces, StepResult, Updater
from captioner.training.validation import validate
from extract.base.errors import CaptionerError
from extract.base.memory import explaining_memory
from extract.base.progress import counting
from extract.base.settings import flatten

logger = logging.getLogger(__name__)

_OUTLIER = 20  # an image with this many times the sentences of the others is to blame for itself


@dataclass
class Progress:
    step: int = 0  # updates made
    validated: int = -1  # the step of the last validation
    best: float = -1.0  # see `Validation.score`
    stalls: int = 0  # validations since the best, or since the rate last fell
    plateaus: int = 0
    seconds: float = 0.0
    # The sums of each step since the log's last entry, over all processes.
    unlogged: list[dict[str, float]] = field(default_factory=list)


class StageLoop:
    def __init__(
        self,
        plan: Plan,
        stage: str,
        model: CaptionModel,
        objective: Objective,
        callbacks: Sequence[Callback],
    ) -> None:
        run, group = self._run, self._group = plan.run, plan.group
        self._plan, self._stage, self._model = plan, stage, model
        self._objective, self._callbacks = objective, callbacks
        self._settings, self._key = run.settings.stages[stage], run.settings.key_of(stage)
        self._epochs = Epochs(plan.dataset.corpus, self._settings)
        self._per_epoch = self._epochs.steps
        self._last_step = self._settings.epochs * self._per_epoch
        self._seed = [run.settings.seed, [*STAGES, *run.settings.pretrain].index(stage)]
        if run.settings.runtime.compile:
            model.compile_blocks()
        self._updater = Updater(model, self._settings, run.settings.runtime.precision, group)
        factor = run.settings.xe.new_word_rate / run.settings.xe.learning_rate
        if stage == "xe" and factor > 1:
            self._updater.hasten(token_axes(run), plan.dataset.corpus.new_ids(run.codec), factor)
        self._progress = Progress()
        if (state := run.state_path(stage)).exists():
            self._progress = Progress(**self._updater.restore(state))
        self._results: list[StepResult] = []  # of the steps whose loss is still on the device
        self._listeners: list[Callback] = []  # the run's log, while it is open
        self._waited = 0.0  # for the present batch
        self._saved_at = time.monotonic()
        self._began = self._saved_at - self._progress.seconds  # as if it had never stopped

    def run(self) -> None:
        progress, group = self._progress, self._group
        if progress.step >= self._last_step and progress.validated == progress.step:
            return
        if progress.step:
            logger.info(
                "%s: resuming at step %d of %d", self._stage, progress.step, self._last_step
            )
        log = open_log(self._run, self._stage, progress.step, progress.validated)
        with ExitStack() as stack:
            group.by_leader(lambda: self._listeners.extend(stack.enter_context(log)))
            steps = counting(self._stage, self._last_step, "steps", done=progress.step)
            self._task = stack.enter_context(steps)
            self._write("start", {}, {})
            self._validate_if_due()
            for pieces, counts in stack.enter_context(closing(self._batches())):
                self._update(pieces, counts)
                self._validate_if_due()
                self._save_or_stop_if_due()

    def _batches(self) -> Generator[tuple[Pieces, bool], None, None]:
        """Each remaining step's keys with their features, which are read ahead across epochs."""
        steps, ahead = tee(self._steps(self._progress.step))
        pieces = (draws for step, _ in ahead for draws in step)
        run, corpus = self._run, self._plan.dataset.corpus
        source = ImaginedFeatures(
            self._plan.records,
            self._model.stored_views,
            corpus.by_key(corpus.targets(run.codec)) if self._epochs.groups else {},
            corpus.image_keys,
            corpus.text_keys if self._epochs.groups else [],
            run.settings.data.text_neighbours,
            run.codec.special.unknown,
        )
        features = load_batches(source, pieces, self._model.stored_views, self._group.device)
        for step, counts in steps:
            started = time.monotonic()
            loaded = [([draw.key for draw in draws], next(features)) for draws in step]
            self._waited = time.monotonic() - started
            yield loaded, counts

    def _steps(self, first_step: int) -> Iterator[tuple[list[list[Draw]], bool]]:
        """For each step, this process's micro-batches, and whether they count."""
        group, parts = self._group, self._settings.accumulation
        for epoch in range(first_step // self._per_epoch, self._settings.epochs):
            batches = self._epochs.batches(self._seed, epoch)
            for batch in batches[max(0, first_step - epoch * self._per_epoch) :]:
                share = batch[group.rank :: group.size]
                # With nothing to do, a process must still join in: it repeats an image, uncounted.
                draws = [Draw(key, (*self._seed, epoch)) for key in share or batch[:1]]
                yield [draws[n::parts] for n in range(min(parts, len(draws)))], bool(share)

    def _update(self, pieces: Pieces, counts: bool) -> None:
        progress = self._progress
        seed = np.random.SeedSequence([*self._seed, progress.step, self._group.rank, 1])
        seed_generators(int(seed.generate_state(1)[0]), self._group.device)
        epoch = progress.step // self._per_epoch
        rate = learning_rate(self._settings, progress.step, self._per_epoch, progress.plateaus)
        try:
            with explaining_memory(lambda: self._memory_advice(pieces)):
                result = self._updater.step(self._objective, pieces, epoch, rate, counts=counts)
        except FloatingPointError:
            self._diverged()
        result.sums["waiting"] = self._waited
        self._results.append(result)
        progress.step += 1
        self._task.advance()
        if progress.step % self._run.settings.runtime.log_steps == 0 or self._validation_due():
            self._log(rate)

    def _memory_advice(self, pieces: Pieces) -> str:
        corpus, samples = self._plan.dataset.corpus, getattr(self._settings, "samples", 0)
        texts = corpus.texts | corpus.rehearsed
        batches = ({key: samples or len(texts[key]) for key in keys} for keys, _ in pieces)
        counts = max(batches, key=lambda sentences: sum(sentences.values()))
        (largest, most), *others = Counter(counts).most_common()
        if others and most < _OUTLIER * fmean(count for _, count in others):
            return (
                f"{len(counts)} images at once are too many for a step: resume with a higher "
                f"{self._key}.accumulation, or start again with a lower model.width"
            )
        remedy = "lower scst.samples" if samples else "give it fewer captions"
        return f"{largest} alone has {most:,} sentences: {remedy}, or lower model.width"

    def _read_results(self) -> None:
        """Only to log or to save, so that a GPU is not waited for at every step."""
        if not self._results:
            return
        losses = torch.stack([result.loss for result in self._results]).tolist()
        own = [{**r.sums, "loss": loss} for r, loss in zip(self._results, losses, strict=True)]
        self._progress.unlogged += map(add_up, zip(*self._group.gather(own), strict=True))
        self._results = []

    def _log(self, rate: float) -> None:
        self._read_results()
        steps, self._progress.unlogged = self._progress.unlogged, []
        sums = add_up(steps)
        values = {"loss": sums.pop("loss") / len(steps), "learning_rate": rate}
        if not math.isfinite(values["loss"]):
            self._diverged()
        values["waiting_seconds"] = sums.pop("waiting") / self._group.size
        sentences = sums.pop("sentences", 1)
        values |= {name: total / sentences for name, total in sums.items()}
        shown = [f"{name} {values[name]:.3f}" for name in ("loss", "reward") if name in values]
        self._task.note = ", ".join(shown)
        self._write("train", values, {})

    def _validation_due(self) -> bool:
        step = self._progress.step
        due = self._plan.dataset.holds_out and validation_due(self._settings, step, self._per_epoch)
        return (due or step == self._last_step) and self._progress.validated != step

    def _validate_if_due(self) -> None:
        if not self._validation_due():
            return
        progress, run, stage = self._progress, self._run, self._stage
        self._check_weights()
        found = validate(self._plan, stage, self._model.eval())
        if found is None:
            self._stop()
        if progress.validated < 0:
            self._save()  # so that weights without a state are never those of a killed run
        epoch = progress.step / self._per_epoch
        tied = found.score == progress.best and found.newer_wins_ties
        holds_out = self._plan.dataset.holds_out
        improved = progress.validated < 0 or not holds_out or found.score > progress.best or tied
        progress.validated = progress.step
        progress.stalls += 1
        if improved:
            progress.best, progress.stalls = found.score, 0
            note = {"step": progress.step, "epoch": epoch, "scores": found.scores}
            # It is too sure of pictures that it has learned for them to set a threshold.
            note |= {"review_below": found.review_below} if holds_out else {"held_out": False}
            weights = self._model.saved_weights()
            self._group.by_leader(lambda: write_tensors(run.weights_path(stage), weights, note))
        elif progress.stalls >= self._settings.patience:
            progress.plateaus, progress.stalls = progress.plateaus + 1, 0
        self._write("val", found.scores, found.captions)
        self._save()
        best = " (best)" if improved and found.scores else ""
        logger.info("%s epoch %.4g: %s%s", stage, epoch, found.summary, best)

    def _save_or_stop_if_due(self) -> None:
        overdue = time.monotonic() - self._saved_at >= self._run.settings.runtime.save_seconds
        wishes = self._group.total({"stop": self._group.stop_signal, "save": overdue})
        if wishes["stop"]:
            self._stop()
        if wishes["save"]:
            self._save()

    def _stop(self) -> NoReturn:
        self._save()
        raise KeyboardInterrupt(
            f"stopped and saved at {self._stage} step {self._progress.step}; "
            "run the same command to resume"
        )

    def _save(self) -> None:
        self._check_weights()
        self._read_results()
        self._progress.seconds = time.monotonic() - self._began
        path = self._run.state_path(self._stage)
        self._group.by_leader(lambda: self._updater.save(path, asdict(self._progress)))
        self._saved_at = time.monotonic()

    def _write(self, kind: EventKind, values: dict[str, float], captions: dict[str, str]) -> None:
        run, step = self._run, self._progress.step
        if kind != "start":
            values = {**values, "seconds": round(time.monotonic() - self._began, 2)}
        place = run.path, self._stage, step, step / self._per_epoch
        event = TrainingEvent(kind, *place, flatten(run.settings), values, captions)

        def tell() -> None:
            for callback in (*self._listeners, *self._callbacks):
                callback(event)

        self._group.by_leader(tell)

    def _check_weights(self) -> None:
        if not torch.stack([p.isfinite().all() for p in self._model.parameters()]).all():
            self._diverged()

    def _diverged(self) -> NoReturn:
        raise CaptionerError(
            f"{self._run.path}: the loss is not finite by {self._stage} step {self._progress.step};"
            f" what was saved before is intact. Try a new run with a lower "
            f"{self._key}.learning_rate, or with {self._key}.clip_norm"
        )
