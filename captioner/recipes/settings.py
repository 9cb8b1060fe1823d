"""Every setting of a training run."""

import re
from dataclasses import dataclass, field
from typing import Literal

from captioner.decoding.settings import MAX_WORDS, DecodeSettings
from captioner.models import ModelSettings
from captioner.stages import STAGES
from captioner.text.codec import OF_MODEL, SUBWORDS, WORDS
from captioner.text.languages import ENGLISH
from extract.base.plugins import names_a_file
from extract.base.settings import parse_mix, require

CAPTIONS = "captions"  # the loss of every model: cross-entropy, and any of its decoders' own


@dataclass(frozen=True, kw_only=True)
class DataSettings:
    codec: str = WORDS  # or "subwords", a tokenizer.json's path, or "model" for a language model's
    language: str = ENGLISH  # or a tokenizer's name: how rewards and validation count words
    max_words: int = 18  # the longest caption, in words or subwords; 0 suits the captions
    min_word_count: int = 6  # of a word, or of two pieces that are to be learned as one
    subwords: int = 8000  # the most pieces to learn
    max_lost: float = 0.5  # the share of tokens, unknown or cut off, past which `train` stops
    split_seed: int = 0  # of the hash that draws missing splits; runs of any `seed` share it
    min_to_split: int = 0  # with fewer images none is drawn, and the last weights are kept
    skip_missing: bool = False  # leave out images that have no features
    drop_worst: float = 0.0  # the share of training pairs to leave out, by SigLIP's agreement
    text_neighbours: int = 20  # --text: the training images from which a group draws its donor
    # spaCy's pipeline, for a recipe that learns from sentence graphs and is given no --graphs
    parser: Literal["en_core_web_sm", "en_core_web_md", "en_core_web_lg"] = "en_core_web_sm"

    def __post_init__(self) -> None:
        require(
            self.codec in (WORDS, SUBWORDS, OF_MODEL) or self.codec.lower().endswith(".json"),
            f"codec is {self.codec!r}; choose {WORDS}, {SUBWORDS} or the path of a tokenizer.json",
        )
        require(0 <= self.max_words <= MAX_WORDS, f"max_words must be from 0 to {MAX_WORDS}")
        require(1 <= self.subwords <= 10**6, "subwords must be from 1 to a million")
        require(0 <= self.max_lost <= 1, "max_lost must be from 0 to 1")
        require(0 <= self.drop_worst < 1, "drop_worst must be at least 0 and under 1")
        require(self.min_word_count >= 1, "min_word_count must be at least 1")
        require(self.text_neighbours >= 1, "text_neighbours must be at least 1")

    @property
    def unused(self) -> tuple[str, ...]:
        """The settings that mean nothing to this codec."""
        ours = {WORDS: ("data.subwords",), SUBWORDS: ()}
        return ours.get(self.codec, ("data.subwords", "data.min_word_count"))


@dataclass(frozen=True, kw_only=True)
class StageSettings:
    epochs: int = 0  # 0 leaves the stage out
    batch_size: int = 10  # images in one update, over all processes
    accumulation: int = 1  # pieces that each process computes its share in, to save memory
    learning_rate: float = 5e-4  # at its peak
    schedule: Literal["step", "plateau", "cosine", "noam"] = "step"  # of the learning rate
    decay: float = 1.0  # step and plateau multiply the rate by this
    decay_epochs: int = 3  # step decays this often
    patience: int = 1  # plateau decays after this many validations without a new best
    warmup_steps: int = 0  # of a linear rise to the peak
    weight_decay: float = 0.0  # AdamW's; at 0 it is plain Adam
    beta2: float = 0.999  # Adam's
    clip_norm: float = 0.0  # of the gradient; 0 turns clipping off
    clip_value: float = 0.0  # of each of its entries; 0 turns clipping off
    validations_per_epoch: int = 1  # each also saves
    validation_steps: int = 0  # short epochs are validated as one, up to this many steps
    text_ratio: float = 3.0  # --text: groups of sentences in an epoch, for each training image
    drift_penalty: float = 0.0  # times each token's KL divergence from the stage's first weights
    # Layers and weights are named as in the state dict.
    trains: tuple[str, ...] = ()  # only these layers or weights learn; none means all
    frozen: tuple[str, ...] = ()  # these do not learn
    unscheduled: tuple[str, ...] = ()  # these learn at `unscheduled_rate` throughout
    unscheduled_rate: float = 5e-4  # a constant learning rate

    @property
    def own_loss(self) -> str:
        """The name of the model's own loss, if the stage learns by one."""
        loss = getattr(self, "loss", CAPTIONS)
        return "" if loss == CAPTIONS else loss

    def __post_init__(self) -> None:
        at_least_one = ("batch_size", "accumulation", "decay_epochs", "patience")
        for name in (*at_least_one, "validations_per_epoch"):
            require(getattr(self, name) >= 1, f"{name} must be at least 1")
        for name in ("epochs", "warmup_steps", "weight_decay", "clip_norm", "clip_value"):
            require(getattr(self, name) >= 0, f"{name} must not be negative")
        require(0 <= self.text_ratio <= 1e6, "text_ratio must be from 0 to a million")
        require(self.drift_penalty >= 0, "drift_penalty must not be negative")
        require(not (self.drift_penalty and self.own_loss), "drift_penalty needs the loss captions")
        require(self.learning_rate > 0, "learning_rate must be above 0")
        require(self.unscheduled_rate > 0, "unscheduled_rate must be above 0")
        require(0 < self.decay <= 1, "decay must be above 0 and at most 1")
        require(0 <= self.beta2 < 1, "beta2 must be at least 0 and under 1")
        require(
            self.schedule != "noam" or self.warmup_steps > 0, "schedule noam needs warmup_steps"
        )


@dataclass(frozen=True, kw_only=True)
class TeacherForcingSettings(StageSettings):
    label_smoothing: float = 0.0  # on the main head
    sampling_increase: float = 0.0  # scheduled sampling's probability rises by this
    sampling_epochs: int = 5  # between two rises
    sampling_limit: float = 0.25  # the most that it rises to

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("label_smoothing", "sampling_increase", "sampling_limit"):
            require(0 <= getattr(self, name) <= 1, f"{name} must be from 0 to 1")
        require(self.sampling_epochs >= 1, "sampling_epochs must be at least 1")


@dataclass(frozen=True, kw_only=True)
class CrossEntropySettings(TeacherForcingSettings):
    min_steps: int = 0  # a new run takes more epochs to reach this, unless `epochs` is named
    rehearsal: float = 0.0  # pictures that --init keeps, in an epoch, for each training image
    new_word_rate: float = 0.0  # the peak for tokens that are not rehearsed, if it is the higher
    word_prior: bool = False  # start the output biases at the words' log frequencies

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.min_steps >= 0, "min_steps must not be negative")
        require(0 <= self.rehearsal <= 1e6, "rehearsal must be from 0 to a million")


@dataclass(frozen=True, kw_only=True)
class PretrainingSettings(TeacherForcingSettings):
    """A stage before cross-entropy, which hands its weights to the next."""

    loss: str = ""  # "captions", or one of the model's `own_losses`
    text_ratio: float = 0.0


@dataclass(frozen=True, kw_only=True)
class SelfCriticalSettings(StageSettings):
    # A weighted sum, such as `cider,invented=0.5`, of cider, bleu, invented, agreement and FILE.py
    reward: tuple[str, ...] = ("cider",)
    # greedy: samples against the greedy sentence. beam: a beam against its mean.
    # others: each sample against the mean of the rest.
    baseline: Literal["greedy", "beam", "others"] = "greedy"
    samples: int = 5  # for each image and direction; the width, for a beam
    # Of the loss. With "sentences" a sentence's log-probability is a sum, as the papers write it.
    average: Literal["words", "sentences"] = "words"
    dropout: bool = False  # in the pass that computes the gradient
    auxiliary_weight: float = 1.0  # of a decoder's own loss, such as Predict Forward's on p3
    lookahead: float = -1.0  # λ for this stage's weights; negative keeps decode.lookahead

    def __post_init__(self) -> None:
        super().__post_init__()
        parse_mix(self.reward, "scst.reward")
        require(self.auxiliary_weight >= 0, "auxiliary_weight must not be negative")
        least = 1 if self.baseline == "greedy" else 2
        require(least <= self.samples <= 1000, f"samples must be from {least} to 1000")


@dataclass(frozen=True, kw_only=True)
class RuntimeSettings:
    """These may change when a run is resumed."""

    # auto is bfloat16 where hardware has it, float16 on older GPUs, and else float32
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    compile: bool = False  # torch.compile; on a CPU it needs a C++ compiler
    save_seconds: float = 300.0  # between saves of the state to resume from
    log_steps: int = 20  # between lines of log.jsonl
    decode_batch_size: int = 0  # images; 0 suits the device and the beam

    def __post_init__(self) -> None:
        require(self.save_seconds >= 0, "save_seconds must not be negative")
        require(self.log_steps >= 1, "log_steps must be at least 1")
        require(self.decode_batch_size >= 0, "decode_batch_size must not be negative")


@dataclass(frozen=True, kw_only=True)
class TrainSettings:
    model: ModelSettings
    seed: int = 0  # of the first weights, the order of the images, dropout and sampling
    # The validation score that picks the weights to keep: a weighted sum, as `CIDEr,CHAIRs=-1`
    best_by: tuple[str, ...] = ("CIDEr",)
    data: DataSettings = field(default_factory=DataSettings)
    pretrain: dict[str, PretrainingSettings] = field(default_factory=dict)  # by name, in order
    xe: CrossEntropySettings = field(default_factory=CrossEntropySettings)
    scst: SelfCriticalSettings = field(default_factory=SelfCriticalSettings)
    decode: DecodeSettings = field(default_factory=DecodeSettings)
    runtime: RuntimeSettings = field(default_factory=RuntimeSettings)

    def __post_init__(self) -> None:
        require(self.seed >= 0, "seed must not be negative")
        require(
            self.data.codec != OF_MODEL or bool(self.model.pretrained),
            f"data.codec is {OF_MODEL}, and this model is built on no language model",
        )
        parse_mix(self.best_by, "best_by")
        for name, stage in self.pretrain.items():
            require(
                bool(re.fullmatch("[a-z][a-z0-9_]{0,39}", name)) and name not in STAGES,
                f"pretrain.{name}: a stage's name is a short lower-case word, and not xe or scst",
            )
            known = ", ".join(other for other, its in self.pretrain.items() if its.loss)
            require(
                bool(stage.loss),
                f"pretrain.{name}.loss must be given, for a new stage; the recipe has "
                f"{known or 'no pretraining'}",
            )
            require(
                stage.loss == CAPTIONS or not (stage.label_smoothing or stage.sampling_increase),
                f"pretrain.{name}: only the loss {CAPTIONS!r} has smoothing and sampling",
            )

    @property
    def stages(self) -> dict[str, StageSettings]:
        """Those that are trained, in order. With no epochs, `xe` still validates and saves."""
        every = {**self.pretrain, "xe": self.xe, "scst": self.scst}
        return {name: stage for name, stage in every.items() if stage.epochs or name == "xe"}

    @property
    def mixes(self) -> dict[str, tuple[str, ...]]:
        """The weighted sums, by key. A part of one may be a user's .py file."""
        return {"scst.reward": self.scst.reward, "best_by": self.best_by}

    @property
    def code(self) -> dict[str, list[str]]:
        """The user's files, for each mix that names any."""
        parts = {key: parse_mix(mix, key) for key, mix in self.mixes.items()}
        return {key: at for key in parts if (at := [*filter(names_a_file, parts[key])])}

    def key_of(self, stage: str) -> str:
        """What the keys of that stage's settings start with."""
        return f"pretrain.{stage}" if stage in self.pretrain else stage
