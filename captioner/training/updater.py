"""Which weights a stage trains, one update of them, and the state that repeating it needs."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from captioner.data.features import Features
from captioner.devices import autocast_dtype
from captioner.models import CaptionModel
from captioner.recipes.settings import StageSettings, TrainSettings
from captioner.runs.tensors import read_tensors, write_tensors
from captioner.training.objectives.loss import BatchLoss, MicroBatch, Objective, count_terms
from captioner.training.process_group import ProcessGroup, add_up
from extract.base.bulk import collector_paused
from extract.base.errors import CaptionerError, SettingsError
from extract.base.formats import Format

Pieces = Sequence[tuple[Sequence[str], Features]]  # each micro-batch's keys, and their features


def _to_version_2(state: tuple[dict[str, Tensor], list[str]]) -> object:
    """Version 1 could give each parameter's moments its number, in place of its name."""
    tensors, names = state
    owners = {f"adam/{index}": f"optimiser/{name}" for index, name in enumerate(names)}
    parts = ((*key.rpartition("/"), value) for key, value in tensors.items())
    return {f"{owners.get(owner, owner)}/{last}": value for owner, _, last, value in parts}, names


STATE = Format("captioner-training-state", [_to_version_2])


class StepResult(NamedTuple):
    """This process's share of a step."""

    loss: Tensor  # still on the device: reading it would make the host wait
    sums: dict[str, float]  # see `MicroBatch.sums`


class Updater:
    @collector_paused()  # the first optimiser imports half of torch
    def __init__(
        self, model: CaptionModel, settings: StageSettings, precision: str, group: ProcessGroup
    ) -> None:
        self.model, self._settings, self._group = model, settings, group
        self._dtype = autocast_dtype(group.device, precision)
        self._scaler = torch.amp.GradScaler(group.device.type, enabled=self._dtype == torch.float16)
        named = dict(model.named_parameters())
        self._parameters, self._names = list(named.values()), []
        freeze(model, settings)
        unscheduled, groups = weights_of(model, settings.unscheduled), []
        for apart, vectors in product((False, True), repeat=2):
            names = [
                n for n, p in named.items() if (n in unscheduled, p.ndim < 2) == (apart, vectors)
            ]
            self._names += names
            options = {"unscheduled": apart} | ({"weight_decay": 0} if vectors else {})
            groups += [{"params": [named[name] for name in names], **options}] if names else []
        self._optimiser = torch.optim.AdamW(  # plain Adam, where the decay is 0
            groups, betas=(0.9, settings.beta2), weight_decay=settings.weight_decay, fused=True
        )
        self._hastened: list[tuple[Tensor, Tensor, float]] = []
        self._loss: Any = BatchLoss(model)
        if group.size > 1:
            self._loss = DistributedDataParallel(self._loss)

    def step(
        self, objective: Objective, pieces: Pieces, epoch: int, rate: float, *, counts: bool = True
    ) -> StepResult:
        """One update. Without `counts`, this process only joins in, and adds no gradient."""
        model = self.model
        with torch.no_grad(), self._autocast():
            batches = [objective.prepare(model, *piece, epoch) for piece in pieces]
        counted = batches if counts else []
        terms = self._group.total(count_terms(model, counted))
        if model.training != objective.dropout:
            model.train(objective.dropout)
        losses = [self._backward(b, terms, counts, last=b is batches[-1]) for b in batches]
        self._descend(rate)
        return StepResult(sum(losses[1:], losses[0]), add_up(batch.sums for batch in counted))

    def hasten(self, axes: Mapping[str, int], tokens: Sequence[int], factor: float) -> None:
        """Lengthen the steps of those tokens' rows. Adam would undo a scaling of the gradient."""
        named, ids = dict(self.model.named_parameters()), torch.tensor(tokens, dtype=torch.long)
        tables = (named[name].data.movedim(axes[name], 0) for name in axes.keys() & named.keys())
        self._hastened = [(table, ids.to(table.device), factor) for table in tables]

    def _autocast(self) -> AbstractContextManager[Any]:
        device = self._group.device
        return torch.autocast(device.type, self._dtype) if self._dtype else nullcontext()

    def _backward(
        self, batch: MicroBatch, terms: Mapping[str, float], counts: bool, *, last: bool
    ) -> Tensor:
        size = self._group.size
        with self._loss.no_sync() if size > 1 and not last else nullcontext():
            with self._autocast():
                loss = self._loss(batch, terms)
            loss = loss if counts else loss * 0
            # DistributedDataParallel averages gradients, where these parts must add up.
            self._scaler.scale(loss * size if size > 1 else loss).backward()
        return loss.detach()

    def _descend(self, rate: float) -> None:
        clip_value, clip_norm = self._settings.clip_value, self._settings.clip_norm
        if clip_value or clip_norm:  # Otherwise the fused optimiser unscales as it goes.
            self._scaler.unscale_(self._optimiser)
        if clip_value:
            nn.utils.clip_grad_value_(self._parameters, clip_value)
        if clip_norm:
            nn.utils.clip_grad_norm_(self._parameters, clip_norm)
        for group in self._optimiser.param_groups:
            group["lr"] = self._settings.unscheduled_rate if group["unscheduled"] else rate
        before = [table[ids] for table, ids, _ in self._hastened]
        self._scaler.step(self._optimiser)
        for (table, ids, factor), rows in zip(self._hastened, before, strict=True):
            table[ids] = rows.lerp(table[ids], factor)
        self._scaler.update()
        self._optimiser.zero_grad()

    def save(self, path: Path, progress: Mapping[str, Any]) -> None:
        """The weights, the optimiser's moments and the loss scaler, with the loop's `progress`."""
        tensors = {f"model/{name}": value for name, value in self.model.saved_weights().items()}
        for index, moments in self._optimiser.state_dict()["state"].items():
            name = self._names[index]
            tensors |= {f"optimiser/{name}/{moment}": value for moment, value in moments.items()}
        note = {"version": STATE.version, "progress": progress, "scaler": self._scaler.state_dict()}
        write_tensors(path, tensors, note)

    def restore(self, path: Path) -> dict[str, Any]:
        """Gives the `progress` that was saved."""
        tensors, note = read_tensors(path)
        tensors, _ = STATE.upgraded((tensors, self._names), note.get("version", 1), path)
        weights, optimiser = {}, self._optimiser.state_dict()
        shapes = {name: parameter.shape for name, parameter in self.model.named_parameters()}
        indices = {f"optimiser/{name}": index for index, name in enumerate(self._names)}
        for key, value in tensors.items():
            if key.startswith("model/"):
                weights[key.removeprefix("model/")] = value
                continue
            owner, _, moment = key.rpartition("/")
            index = indices.get(owner)
            if index is None or (value.ndim and value.shape != shapes[self._names[index]]):
                raise CaptionerError(f"{path}: {key} fits no parameter of the model")
            optimiser["state"].setdefault(index, {})[moment] = value
        self.model.load_saved_weights(weights)
        self._optimiser.load_state_dict(optimiser)
        if note["scaler"]:
            self._scaler.load_state_dict(note["scaler"])
        return note["progress"]


def weights_of(model: nn.Module, layers: Iterable[str]) -> set[str]:
    """The names of the parameters that are one of `layers`, or inside one."""
    prefixes = tuple(f"{layer}." for layer in layers)
    return {name for name, _ in model.named_parameters() if f"{name}.".startswith(prefixes)}


def trained_weights(model: nn.Module, stage: StageSettings) -> set[str]:
    """Those that the model itself has frozen stay so."""
    names = {name for name, weights in model.named_parameters() if weights.requires_grad}
    chosen = names & weights_of(model, stage.trains) if stage.trains else names
    return chosen - weights_of(model, stage.frozen)


def freeze(model: nn.Module, stage: StageSettings) -> None:
    """For good: the next stage loads its own copy of the model."""
    trained = trained_weights(model, stage)
    for name, weights in model.named_parameters():
        weights.requires_grad_(name in trained)


def check_layer_names(model: nn.Module, settings: TrainSettings) -> None:
    for name, stage in settings.stages.items():
        key = settings.key_of(name)
        for field in ("trains", "frozen", "unscheduled"):
            for layer in getattr(stage, field):
                if not weights_of(model, [layer]):
                    layers = dict.fromkeys(n.partition(".")[0] for n, _ in model.named_parameters())
                    raise SettingsError(
                        f"{key}.{field}: no weights are called {layer!r}; they are under "
                        f"{', '.join(layers)}"
                    )
        if not trained_weights(model, stage):
            raise SettingsError(f"{key}.frozen leaves nothing to train")
