"""The contract: all that training, decoding and plotting ask of a model.

A model is a module that defines `Settings`, a `ModelSettings`, and `Model`, a `CaptionModel` that
is built as `Model(settings, sizes)`. `captioner.checks.check_model` tests what is promised here.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, cast, get_type_hints

import torch
from torch import Tensor, nn

from captioner.data.features import Features, View
from captioner.data.graphs.scene_graphs import SceneGraphs
from captioner.data.packing import Packing, Sentences
from captioner.models.preprocessing import Standardiser, without_some_cells
from captioner.text.vocabulary import Direction, SpecialIds, Vocabulary
from extract.base.settings import require
from extract.store import ViewInfo

State = dict[str, Tensor]  # every tensor is [hypotheses, ...], so that beams can be reordered

# Types for settings. `ModelSettings` checks the range of any field that is declared as one.
Count = Annotated[int, "at least 1"]
Rate = Annotated[float, "at least 0 and under 1"]
Weight = Annotated[float, "at least 0"]
Heads = Annotated[int, "a divisor of the width"]
Views = str | tuple[str, ...]  # a view's name, or several; "both" is regions and grid

POOLED = ":pooled"  # After a view's name: its pooled vector, read as a grid of one cell.


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    """The `model.*` settings. A subclass adds its own, and checks them with `require`."""

    most_views: ClassVar[int] = 1  # how many the model can read

    views: Views = "regions"  # those of the store that it reads
    width: Count = 512  # of the hidden vectors
    dropout: Rate = 0.5  # wherever no other rate applies
    standardise: bool = False  # scale each feature vector, and subtract the training mean
    feature_norm: bool = False  # a LayerNorm after each view's projection
    grid_dropout: Rate = 0.0  # the share of each grid's cells that a training step leaves out
    names: str = ""  # a SigLIP view, whose pooled vector picks names for the model to read and copy
    name_hiding: Rate = 0.2  # the share of images, and of names' meanings, that a step hides

    def __post_init__(self) -> None:
        if not isinstance(self.views, str) and len(self.views) == 1:
            object.__setattr__(self, "views", self.views[0])  # a key of `Sizes.features`
        names = self.view_names
        require(0 < len(set(names)) == len(names), "views must name at least one, and none twice")
        require(not names[0].endswith(POOLED), "views: a pooled vector cannot come first")
        for name in names:
            require(not hasattr(nn.ModuleDict(), name), f"views: no layer can be called {name}")
        for owner in (ModelSettings, type(self)):
            for name, kind in get_type_hints(owner, include_extras=True).items():
                value = getattr(self, name)
                if kind in (Count, Heads):
                    require(value >= 1, f"{name} must be at least 1")
                require(kind != Rate or 0 <= value < 1, f"{name} must be at least 0 and under 1")
                require(kind != Weight or value >= 0, f"{name} must not be negative")
                require(kind != Heads or self.width % value == 0, f"{name} must divide the width")

    @property
    def view_names(self) -> tuple[str, ...]:
        """The views read. The decoder attends to the first."""
        views = ("regions", "grid") if self.views == "both" else self.views
        names = (views,) if isinstance(views, str) else tuple(views)
        require(
            len(names) <= self.most_views,
            f"views names {len(names)} views, and this model reads at most {self.most_views}",
        )
        return names

    @property
    def stored_views(self) -> tuple[str, ...]:
        """Those that a store must have, for `view_names` to be read."""
        read = filter(None, (*self.view_names, self.names))
        return tuple(dict.fromkeys(name.removesuffix(POOLED) for name in read))

    @property
    def predicate_count(self) -> int:
        """How many predicates the model tells apart in `View.relations`; 0 if it reads none."""
        return 0

    @property
    def pretrained(self) -> str:
        """The hub's name, or the folder, of any language model that the model is built on."""
        return ""


@dataclass(frozen=True)
class Sizes:
    """What the data decides about a model's shape."""

    vocabulary: int
    # Each view's `kind` and `width`, its `shape` if a grid, and the width of its `pooled` vector.
    views: Mapping[str, ViewInfo]
    word_vectors: int = 0  # the width of the GloVe vectors, if any
    labels: int = 0  # of sentence graphs, besides those that are tokens; see `SceneGraphs`
    special: SpecialIds = Vocabulary.special  # the codec's start, end and unknown ids
    spellings: Mapping[int, str] = field(default_factory=dict)  # of the others, with any space
    pretrained: str = ""  # the very version of `ModelSettings.pretrained` that the run began with

    def __post_init__(self) -> None:
        pooled = {
            name + POOLED: replace(info, width=info.pooled, kind="grid", shape=(1, 1), pooled=0)
            for name, info in self.views.items()
            if info.pooled
        }
        object.__setattr__(self, "views", {**self.views, **pooled})

    @property
    def features(self) -> dict[str, int]:
        """Each view's width."""
        return {name: info.width for name, info in self.views.items()}


@dataclass(frozen=True)
class StepOptions:
    """The defaults give the distribution that the decoder trains on."""

    lookahead: float = 0.0  # Predict Forward's λ, for decoders that predict ahead
    normalise_lookahead: bool = False
    attention: bool = False


class Prediction(NamedTuple):
    logits: Tensor  # [tokens, vocabulary]
    auxiliary_loss: Tensor | None = None  # summed over `Decoder.auxiliary_terms` terms


class Step(NamedTuple):
    log_probs: Tensor  # [hypotheses, vocabulary], float32
    state: State
    attention: Tensor | None  # [hypotheses, most vectors], on request, if the model `has_attention`


class OwnLoss(NamedTuple):
    """A loss of the model's own, which a recipe's `pretrain` stage can name."""

    per: Literal["image", "token"]  # what it is averaged over
    reads_graphs: bool = False


class Examples(NamedTuple):
    """What such a loss is computed on."""

    features: Features  # as `encode` gets them
    sentences: Sentences  # the images' captions, in reading order
    graphs: SceneGraphs | None  # of those captions, if the loss reads them


class Decoder(nn.Module, ABC):
    """Writes sentences in one direction."""

    predicts_ahead = False  # whether `StepOptions.lookahead` changes its distribution

    @abstractmethod
    def prepare(self, memory: Any) -> Any:
        """The context: whatever depends on the image alone, computed once for all sentences."""

    @abstractmethod
    def forward(self, context: Any, sentences: Sentences) -> Prediction:
        """Predict every token under teacher forcing."""

    @abstractmethod
    def start(self, context: Any, rows: Packing) -> State:
        """The state before the first token, for hypotheses grouped by image as in `rows`."""

    @abstractmethod
    def step(
        self, context: Any, state: State, tokens: Tensor, rows: Packing, options: StepOptions
    ) -> Step:
        """Read one more token [hypotheses] and predict the next."""

    def auxiliary_terms(self, sentences: Sentences) -> int:
        return 0

    # The rest is optional. It only makes a search faster, and only an accelerator's calls it.

    def reserve(self, context: Any, steps: int) -> Any:
        """A context with which the state keeps its shapes from `start` through `steps` steps, as
        `decode.capture` needs. `step` may then write into the state that it is given."""
        return context

    def can_join(self, other: "Decoder") -> bool:
        """Whether `join` can put this decoder and `other` in one batch."""
        return False

    def join(self, other: "Decoder", context: Any, others: Any) -> tuple["Decoder", Any]:
        """A decoder, and its context, for a batch that has every image twice. It searches the
        first half as this one would with `context`, and the second as `other` with `others`."""
        raise NotImplementedError


class CaptionModel(nn.Module, ABC):
    """Encodes an image once, and offers a decoder for each reading direction."""

    own_losses: ClassVar[dict[str, OwnLoss]] = {}  # by name; see `own_loss`
    has_attention: ClassVar[bool] = True  # whether a `Step` gives it on request
    attention_note: ClassVar[str] = ""  # said when its attention is drawn, if that could mislead

    def __init__(self, settings: ModelSettings, sizes: Sizes) -> None:
        super().__init__()
        self.views, self.stored_views = settings.view_names, settings.stored_views
        self.special, self.vocabulary_size = sizes.special, sizes.vocabulary
        self.written_ids = sizes.vocabulary  # that `directions` score; more, if it has names
        self._grid_dropout = settings.grid_dropout
        self.standardisers = nn.ModuleDict()
        if settings.standardise:
            self.standardisers.update({v: Standardiser(sizes.features[v]) for v in self.views})
        self.decoders = nn.ModuleList()  # the forward one first
        self.namer: Any = None  # with `model.names`; see naming.py. A model itself never uses it.

    def forward(self, features: Features) -> Any:
        """The memory that every decoder's `prepare` takes."""
        return self.namer(self, features) if self.namer else self.encode(self.preprocess(features))

    def preprocess(self, features: Features) -> Features:
        """From stored features to those that `encode` gets."""
        seen = self._inputs(features)
        if self.training and self._grid_dropout:
            for name, view in seen.items():
                if view.kind == "grid" and not name.endswith(POOLED):
                    seen[name] = without_some_cells(view, self._grid_dropout)
        for name, standardiser in self.standardisers.items():
            seen[name] = seen[name].with_rows(standardiser(seen[name].rows))
        return seen

    def _inputs(self, features: Features) -> dict[str, View]:
        return {
            name: features[name.removesuffix(POOLED)].as_one_cell()
            if name.endswith(POOLED)
            else features[name]
            for name in self.views
        }

    @abstractmethod
    def encode(self, features: Features) -> Any:
        """The memory, from a `View` for each of `self.views`, with its boxes, ids and the rest.

        Its rows are standardised, and some of a grid's left out, if the settings say so.
        """

    def own_loss(self, name: str, examples: Examples) -> Tensor:
        """One of `own_losses`, summed over the batch's images or tokens, in float32."""
        raise NotImplementedError

    @property
    def directions(self) -> dict[Direction, Decoder]:
        names: tuple[Direction, ...] = ("forward", "backward")
        decoders = map(self.namer.decoder, self.decoders) if self.namer else self.decoders
        return {n: cast(Decoder, d) for n, d in zip(names, decoders, strict=False)}

    def saved_weights(self) -> dict[str, Tensor]:
        """The part of the state dict that a run saves. A model that wraps a frozen pretrained
        network leaves that out, and loads it itself when it is built."""
        return self.state_dict()

    def load_saved_weights(self, weights: Mapping[str, Tensor], assign: bool = False) -> None:
        """As `load_state_dict`, errors included, for exactly the names of `saved_weights`."""
        expected = self.saved_weights().keys()
        for problem, names in [
            ("Missing", expected - weights.keys()),
            ("Unexpected", weights.keys() - expected),
        ]:
            if names:
                raise RuntimeError(f"Error in loading:\n{problem}: {', '.join(sorted(names))}")
        self.load_state_dict(weights, strict=False, assign=assign)

    # Training calls the rest, on a new model and in this order. The last four pass the call on to
    # each layer that has a method of the same name; override one to serve a layer of your own.

    @torch.no_grad()
    def set_feature_means(self, batches: Iterable[Features]) -> None:
        """Start from a sample of the training images, as stored. It is read only if iterated."""
        if not self.standardisers:
            return
        layers = self.standardisers.items()
        inputs = map(self._inputs, batches)
        means = [{v: layer(batch[v].rows).mean(0) for v, layer in layers} for batch in inputs]
        for view, layer in layers:
            layer.get_buffer("mean").add_(torch.stack([mean[view] for mean in means]).mean(0))

    @torch.no_grad()
    def set_word_counts(self, counts: Tensor, shares: Tensor) -> None:
        """Both are [vocabulary]: how often each token occurs in the training captions, and in what
        share of the images. They are 0 if the model is about to take another run's weights."""
        counts = counts.clone()
        counts[[self.special.end, *self.special.never_written]] = 0
        for method in _methods(self, "set_word_counts"):
            method(counts)

    @torch.no_grad()
    def set_word_prior(self, log_frequencies: Tensor) -> bool:
        """With `xe.word_prior`: start each `WordScores` at [vocabulary]. Whether there was any."""
        return True in [method(log_frequencies) for method in _methods(self, "set_word_prior")]

    @torch.no_grad()
    def set_word_vectors(self, ids: Tensor, vectors: Tensor) -> bool:
        """With GloVe: give each `WordEmbedding` these [ids, width] rows. Whether there was any."""
        return bool([method(ids, vectors) for method in _methods(self, "set_word_vectors")])

    def compile_blocks(self) -> None:
        """With `runtime.compile`, before each stage: compile each `RowWiseBlock` in place."""
        for method in _methods(self, "compile_blocks"):
            method()


def _methods(module: nn.Module, name: str) -> Iterator[Callable[..., Any]]:
    """Of the outermost layers that have one."""
    for layer in module.children():
        yield from [getattr(layer, name)] if hasattr(layer, name) else _methods(layer, name)
