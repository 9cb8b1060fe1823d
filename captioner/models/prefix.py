"""An image as the prefix of a pretrained language model, after ClipCap (Mokady et al. 2021).

Only the tokens of the run's vocabulary are scored, so the output layer is a small part of the
language model's own.
"""

import inspect
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from captioner.data.features import Features
from captioner.data.packing import Packing, Sentences
from captioner.models import CaptionModel, Decoder, ModelSettings, Sizes
from captioner.models.interface import Count, Heads, Prediction, Rate, State, Step, StepOptions
from captioner.models.layers.features import projection
from extract.base.errors import SettingsError
from extract.networks.pretrained import Pretrained

Past = list[tuple[Tensor, Tensor]]  # each layer's keys and values: [rows, heads, tokens, size]


@dataclass(frozen=True, kw_only=True)
class Settings(ModelSettings):
    most_views = 2

    language_model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"  # OWNER/NAME, or a folder
    adapt: Literal["frozen", "lora", "whole"] = "lora"  # how the language model learns
    lora_rank: Count = 16  # of the update to each of its linear layers
    prefix_length: Count = 8  # vectors that stand for an image
    heads: Heads = 8  # of the attention from those to the views
    dropout: Rate = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        if (folder := Path(self.language_model).expanduser()).is_dir():
            object.__setattr__(self, "language_model", str(folder.resolve()))

    @property
    def pretrained(self) -> str:
        return self.language_model


class Model(CaptionModel):
    has_attention = False

    def __init__(self, settings: Settings, sizes: Sizes) -> None:
        super().__init__(settings, sizes)
        self.decoders.append(decoder := _LanguageModel(settings, sizes))
        width, dropout, norm = settings.width, settings.dropout, settings.feature_norm
        self.projections = nn.ModuleList(
            projection(sizes.features[view], width, dropout, norm) for view in self.views
        )
        self.queries = nn.Linear(width * len(self.views), width * settings.prefix_length)
        self.attention = nn.MultiheadAttention(width, settings.heads, batch_first=True)
        self.output = nn.Sequential(nn.Dropout(dropout), nn.Linear(width, decoder.reads.shape[1]))
        self.norm = nn.LayerNorm(decoder.reads.shape[1])
        self._scale = decoder.reads.square().mean().sqrt().item()  # of the tokens' vectors
        named = self.named_parameters()
        self._frozen = {name for name, weights in named if not weights.requires_grad}

    def encode(self, features: Features) -> Tensor:
        """[images, prefix length, the language model's width]."""
        pairs = zip(self.projections, (features[view] for view in self.views), strict=True)
        views = [view.with_rows(project(view.rows)) for project, view in pairs]
        rows = torch.cat([view.padded() for view in views], 1)  # [images, vectors, width]
        padding = ~torch.cat([view.packing.mask for view in views], 1)
        queries = self.queries(torch.cat([view.mean() for view in views], 1))
        queries = queries.unflatten(1, (-1, rows.shape[2]))
        found, _ = self.attention(queries, rows, rows, padding, need_weights=False)
        return self._scale * self.norm(self.output(queries + found))

    def saved_weights(self) -> dict[str, Tensor]:
        return {name: w for name, w in self.state_dict().items() if name not in self._frozen}


class _LanguageModel(Decoder):
    """Its context is the prefix's keys and values, which all of an image's sentences share."""

    def __init__(self, settings: Settings, sizes: Sizes) -> None:
        super().__init__()
        source = Pretrained.named(sizes.pretrained or settings.language_model)
        network = source.network("AutoModelForCausalLM", torch.float32).requires_grad_(False)
        layers = set(getattr(network.config, "layer_types", None) or ())
        if not network.is_backend_compatible() or layers - {"full_attention", "sliding_attention"}:
            raise SettingsError(
                f"model.language_model: a {network.config.model_type} model cannot take a prefix; "
                "name a plain causal Transformer, such as one of Llama's, Qwen's or GPT-2's kind"
            )
        network.set_attn_implementation("eager")  # Fused attention is slower on so few tokens.
        read, written = _token_ids(source.open("AutoTokenizer"), sizes)
        reads = [network.get_input_embeddings()(ids).mean(0) for ids in read]
        writes = [network.get_output_embeddings().weight[ids].mean(0) for ids in written]
        whole = settings.adapt == "whole"
        self.reads = nn.Parameter(torch.stack(reads), whole)  # [vocabulary, width]
        self.writes = nn.Parameter(torch.stack(writes), whole)
        self.body = network.base_model.requires_grad_(whole).train()
        self.body.get_input_embeddings().requires_grad_(False)  # `reads` stands for it
        is_renamed = "cache" in inspect.signature(self.body.forward).parameters  # by transformers
        self._cache = "cache" if is_renamed else "past_key_values"
        if settings.adapt == "lora":
            import peft

            turned = any(type(layer).__name__ == "Conv1D" for layer in self.body.modules())
            lora = peft.LoraConfig(target_modules="all-linear", fan_in_fan_out=turned)
            lora.r = lora.lora_alpha = settings.lora_rank
            peft.inject_adapter_in_model(lora, self.body)

    def prepare(self, memory: Tensor) -> Past:
        return self._read(memory, None)[1]

    def forward(self, context: Past, sentences: Sentences) -> Prediction:
        """An image's sentences stand in one row. Each sees the prefix, and itself."""
        by_image, prefix = sentences.tokens_by_image, context[0][0].shape[2]
        vectors = by_image.pad(functional.embedding(sentences.inputs, self.reads))
        positions = by_image.pad(sentences.positions)  # [images, tokens]
        places = torch.arange(by_image.slots, device=positions.device)
        back = places[:, None] - places  # [tokens, tokens]: how far a key lies before its query
        hidden = functional.pad((back < 0) | (back > positions[..., None]), (prefix, 0))
        mask = torch.where(hidden[:, None], -torch.inf, 0.0)
        states, _ = self._read(
            vectors, context, attention_mask=mask, position_ids=prefix + positions
        )
        return Prediction(functional.linear(by_image.pack(states), self.writes))

    def start(self, context: Past, rows: Packing) -> State:
        return {name: x.index_select(0, rows.group) for name, x in _as_state(context).items()}

    def step(
        self, context: Past, state: State, tokens: Tensor, rows: Packing, options: StepOptions
    ) -> Step:
        past = [(state[f"keys {n}"], state[f"values {n}"]) for n in range(len(context))]
        states, past = self._read(functional.embedding(tokens, self.reads)[:, None], past)
        logits = functional.linear(states[:, 0], self.writes)
        return Step(logits.float().log_softmax(1), _as_state(past), None)

    def _read(self, vectors: Tensor, past: Past | None, **layout: Tensor) -> tuple[Tensor, Past]:
        """[rows, tokens, width] in and out."""
        from transformers import DynamicCache

        layout[self._cache] = cache = DynamicCache(past)
        output = self.body(inputs_embeds=vectors, use_cache=True, **layout)
        return output.last_hidden_state, [(layer.keys, layer.values) for layer in cache.layers]


def _as_state(past: Past) -> State:
    layers = (zip((f"keys {n}", f"values {n}"), both, strict=True) for n, both in enumerate(past))
    return {name: value for layer in layers for name, value in layer}


def _token_ids(tokenizer: Any, sizes: Sizes) -> tuple[list[Tensor], list[Tensor]]:
    """For each of our ids, the language model's: as it is read, and as it is written.

    It is one token, but for a character of several, or a piece that another codec has cut.
    """
    # After another token, since some tokenizers drop a space at the start.
    first = tokenizer.encode("a", add_special_tokens=False)
    texts = tokenizer.batch_decode(
        [[*first, token] for token in range(len(tokenizer))], clean_up_tokenization_spaces=False
    )
    own = {text.lstrip()[1:]: [token] for token, text in enumerate(texts)}
    spelt = {sizes.special.start: ":", **sizes.spellings}
    pieces = (spelt.get(n, " thing") for n in range(sizes.vocabulary))  # for an unknown word
    read = [own.get(text) or tokenizer.encode(text, add_special_tokens=False) for text in pieces]
    written = [
        [tokenizer.eos_token_id] if n == sizes.special.end else i for n, i in enumerate(read)
    ]
    return [*map(torch.tensor, read)], [*map(torch.tensor, written)]
