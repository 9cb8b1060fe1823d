"""One or more models' decoders of a direction, driven as one."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any

import torch
from torch import Tensor

from captioner.data.features import Features, View
from captioner.data.packing import Packing, Sentences
from captioner.devices import aligned, launch_bound
from captioner.models.fast.linear import one_cast
from captioner.models.interface import CaptionModel, Decoder, State, StepOptions
from captioner.models.layers.likelihood import token_losses
from captioner.names.best import BestNames
from captioner.text.vocabulary import Direction, SpecialIds, TokenIds
from extract.base.errors import SettingsError


@dataclass(frozen=True)
class Ensemble:
    """Decoders that have seen a batch of images. Their probabilities are averaged."""

    direction: Direction
    members: list[tuple[Decoder, Any]]  # each with its context
    images: int
    device: torch.device
    models: Sequence[CaptionModel]  # which hold every weight that the decoders read
    weights: tuple[float, ...] = ()  # each member's; none means equal ones
    names: Sequence[BestNames] = (BestNames(),)  # each image's

    @property
    def special(self) -> SpecialIds:
        return self.models[0].special

    @property
    def predicts_ahead(self) -> bool:
        return any(decoder.predicts_ahead for decoder, _ in self.members)

    def packed(self, by_image: Sequence[Sequence[TokenIds]], limit: int | None = None) -> Sentences:
        """Each image's sentences, as the decoders read them."""
        if self.names[0].places:
            by_image = [[*map(n.by_rank, its)] for n, its in zip(self.names, by_image, strict=True)]
        return Sentences.of(by_image, self.special, self.direction, self.device, limit)

    def log_probs(self, sentences: Sequence[Sequence[TokenIds]]) -> Tensor:
        """[sentences]: each one's log-probability under teacher forcing."""
        by_token, batch = self.token_log_probs(sentences)
        return batch.sum_by_sentence(by_token)

    def token_log_probs(self, sentences: Sequence[Sequence[TokenIds]]) -> tuple[Tensor, Sentences]:
        """[tokens], and how they are laid out."""
        batch = self.packed(sentences)
        by_member = [
            -token_losses(decoder(context, batch).logits, batch.targets)
            for decoder, context in self.members
        ]
        return _mean_probability(by_member, self.weights), batch

    def can_join(self, other: "Ensemble") -> bool:
        pairs = zip(self.members, other.members, strict=False)
        matched = len(self.members) == len(other.members) and launch_bound(self.device)
        matched = matched and self.weights == other.weights
        return matched and all(ours.can_join(theirs) for (ours, _), (theirs, _) in pairs)

    def join(self, other: "Ensemble") -> "Ensemble":
        """Both as one, whose batch has each image twice: for this one, and then for `other`."""
        pairs = zip(self.members, other.members, strict=True)
        members = [ours.join(theirs, mine, others) for (ours, mine), (theirs, others) in pairs]
        return replace(self, members=members, images=2 * self.images)


Ensembles = Mapping[Direction, Ensemble]  # what `encode` makes of a batch


@torch.no_grad()
def encode(
    models: Sequence[CaptionModel], features: Features, weights: Sequence[float] = ()
) -> dict[Direction, Ensemble]:
    """Encode once with each model; give an ensemble for each direction that any of them has."""
    packing = next(iter(features.values())).packing
    device = packing.index.device
    if launch_bound(device):
        features = {name: _rounded_up(view) for name, view in features.items()}
    ensembles: dict[Direction, Ensemble] = {}
    names = models[0].namer.best(features) if models[0].namer else [BestNames()] * packing.groups
    for model in models:
        with one_cast(model):
            memory = model(features)
            for direction, decoder in model.directions.items():
                pairs = zip(models, weights, strict=bool(weights))
                theirs = tuple(weight for other, weight in pairs if direction in other.directions)
                empty = Ensemble(direction, [], packing.groups, device, models, theirs, names)
                members = ensembles.setdefault(direction, empty).members
                members.append((decoder, decoder.prepare(memory)))
    return ensembles


def _rounded_up(view: View) -> View:
    """With some more padding, so that batches come in few shapes, and those that kernels like."""
    packing, slots = view.packing, aligned(view.packing.slots)
    if packing.dense or slots == packing.slots:
        return view
    index = packing.index.add(packing.group, alpha=slots - packing.slots)
    return replace(view, packing=Packing(index, packing.groups, slots))


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """A context, whose form is the model's own, with `function` applied to each of its tensors."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        items = [map_tensors(function, item) for item in value]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    if isinstance(value, dict):
        return {name: map_tensors(function, item) for name, item in value.items()}
    if is_dataclass(value) and not isinstance(value, type):
        parts = {field.name: getattr(value, field.name) for field in fields(value)}
        return type(value)(**map_tensors(function, parts))
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise SettingsError(
        f"this model's context holds a {type(value).__name__}; decode.capture and ONNX take only "
        "tensors, numbers, tuples, lists, dicts and dataclasses"
    )


class SearchState:
    """An ensemble's progress through [images, k] hypotheses.

    On a CPU it computes only the hypotheses that are still alive. On an accelerator it computes
    them all, since finding out which are alive would make the host wait at every step. There, if it
    is told the most `steps` that it will take, every step has the same shapes.
    """

    def __init__(
        self, ensemble: Ensemble, k: int, options: StepOptions, steps: int | None = None
    ) -> None:
        self._members, self._weights, self._options = ensemble.members, ensemble.weights, options
        self.skips_dead = not launch_bound(ensemble.device)
        self.rows = Packing.full(ensemble.images, k, ensemble.device)
        self.states: list[State] = []  # each member's
        self.attention: Tensor | None = None  # [rows, vectors], the first member's
        if not self.skips_dead:
            if steps:
                self._members = [(d, d.reserve(context, steps)) for d, context in self._members]
            self._first_rows = self.rows.pad(self.rows.group)[:, :1] * k  # [images, 1]
            self._start()
            self.unshare()

    def advance(self, tokens: Tensor, alive: Tensor, parents: Tensor | None = None) -> Tensor:
        """Log-probabilities [rows, vocabulary] of the next token, for the hypotheses in `rows`.

        The arguments are [images, k]. `parents` says which of the image's hypotheses each one
        continues; by default, itself.
        """
        if self.skips_dead:
            self._keep_alive(alive, parents)
        elif parents is not None:
            keep = (parents + self._first_rows).flatten()
            self.states = [_reordered_together(state, keep) for state in self.states]
        steps = [
            decoder.step(context, state, self.rows.pack(tokens), self.rows, self._options)
            for (decoder, context), state in zip(self._members, self.states, strict=True)
        ]
        self.states = [step.state for step in steps]
        self.attention = steps[0].attention
        return _mean_probability([step.log_probs for step in steps], self._weights)

    def unshare(self) -> None:
        """Give each tensor of the states memory of its own, which a decoder need not do."""
        self.states = [{name: value.clone() for name, value in s.items()} for s in self.states]

    def _start(self) -> None:
        self.states = [decoder.start(context, self.rows) for decoder, context in self._members]

    def _keep_alive(self, alive: Tensor, parents: Tensor | None) -> None:
        before = self.rows
        index = alive.flatten().nonzero()[:, 0]
        self.rows = Packing(index, before.groups, before.slots, dense=len(index) == alive.numel())
        if not self.states:
            self._start()
        elif parents is not None or len(before) != len(self.rows):
            row_at = before.pad(torch.arange(len(before), device=alive.device))
            keep = self.rows.pack(row_at if parents is None else row_at.gather(1, parents))
            self.states = [
                {name: value.index_select(0, keep) for name, value in state.items()}
                for state in self.states
            ]


def _reordered_together(state: State, keep: Tensor) -> State:
    """Rows `keep` of every tensor; those of one shape and type are reordered as one."""
    alike: dict[Any, list[str]] = {}
    for name, value in state.items():
        alike.setdefault((*value.shape, value.dtype), []).append(name)
    moved = dict(state)
    for names in alike.values():
        tensors = [state[name] for name in names]
        stack = torch.stack(tensors) if len(names) > 1 else tensors[0][None]
        moved.update(zip(names, stack.index_select(1, keep).unbind(), strict=True))
    return moved


def _mean_probability(log_probs: list[Tensor], weights: Sequence[float]) -> Tensor:
    if len(log_probs) == 1:
        return log_probs[0]
    if weights:
        log_probs = [own + math.log(w) for own, w in zip(log_probs, weights, strict=True)]
    return torch.stack(log_probs).logsumexp(0) - math.log(sum(weights) or len(log_probs))
