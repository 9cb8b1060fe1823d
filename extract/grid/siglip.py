"""SigLIP's vision tower (Zhai et al. 2023), read from transformers' files.

Importing transformers itself takes longer than captioning a photograph.
"""

from dataclasses import dataclass, fields
from functools import partial
from types import SimpleNamespace

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from extract.base.errors import ExtractError
from extract.base.formats import Json
from extract.grid.architecture import Architecture, as_map, of_patches, preprocessing_of
from extract.networks.hub import Repository
from extract.networks.inference import seeded_initialisation
from extract.networks.weights import Tensors, Weights, read_state_dict
from extract.settings import GridSettings

_GELUS = {"gelu_pytorch_tanh": "tanh", "gelu": "none"}
# What preprocessor_config.json may set, and what it means where it does not.
_PROCESSOR = {
    "size": 224,
    "resample": Image.Resampling.BICUBIC,
    "do_rescale": True,
    "rescale_factor": 1 / 255,
    "do_normalize": True,
    "image_mean": (0.5, 0.5, 0.5),
    "image_std": (0.5, 0.5, 0.5),
}


@dataclass(frozen=True)
class _Config:
    """The names and defaults are those of config.json."""

    hidden_size: int = 768
    intermediate_size: int = 3072
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    image_size: int = 224
    patch_size: int = 16
    layer_norm_eps: float = 1e-6
    hidden_act: str = "gelu_pytorch_tanh"
    vision_use_head: bool = True

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if type(value) is not field.type or (field.type in (int, float) and value <= 0):
                raise ValueError(f"{field.name} is {value!r}")
        if self.hidden_act not in _GELUS:
            raise ValueError(f"hidden_act is {self.hidden_act}, not {' or '.join(_GELUS)}")
        if self.image_size < self.patch_size:
            raise ValueError("image_size is under patch_size")
        if self.hidden_size % self.num_attention_heads:
            raise ValueError("num_attention_heads does not divide hidden_size")


def architecture(repository: Repository, saved: Json, settings: GridSettings) -> Architecture:
    """`saved` is its config.json."""
    processing = repository.read_json("preprocessor_config.json")
    with repository.explaining("its configuration"):
        vision = dict(saved.get("vision_config", saved))
        config = _Config(**{k: v for k, v in vision.items() if k in vars(_Config())})
        given = {k: v for k, v in processing.items() if k in _PROCESSOR and v is not None}
        steps = preprocessing_of(SimpleNamespace(**_PROCESSOR | given)).changed(settings)
    pooled = settings.pooled and config.vision_use_head
    network = partial(_network, config, steps.size, pooled)
    return of_patches("siglip", config, steps, pooled, network)


def _network(config: _Config, size: int, pooled: bool, weights: Weights) -> nn.Module:
    with torch.device("meta" if weights.path else "cpu"), seeded_initialisation():
        tower = _Tower(config, pooled)
    if weights.path:
        try:
            state = _renamed(read_state_dict(weights.path), config.num_hidden_layers)
            tower.load_state_dict({k: state[k] for k in tower.state_dict()}, assign=True)
        except (KeyError, RuntimeError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else "a shape differs"
            raise ExtractError(f"{weights.path}: not weights of siglip: {cause}") from error
    tower.resize(size // config.patch_size)
    return tower.float().eval()


class _FeedForward(nn.Sequential):
    def __init__(self, config: _Config) -> None:
        width, inner = config.hidden_size, config.intermediate_size
        norm = nn.LayerNorm(width, config.layer_norm_eps)
        gelu = nn.GELU(_GELUS[config.hidden_act])
        super().__init__(norm, nn.Linear(width, inner), gelu, nn.Linear(inner, width))


def _attend(query: Tensor, key: Tensor, value: Tensor, heads: int) -> Tensor:
    """[B, queries, C] and twice [B, tokens, C] to [B, queries, C]."""
    by_head = (part.unflatten(2, (heads, -1)).transpose(1, 2) for part in (query, key, value))
    return _attention(*by_head).transpose(1, 2).flatten(2)


def _attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    if query.is_cpu and query.dtype == torch.bfloat16:  # The fused kernel has half the speed.
        return (query * query.shape[-1] ** -0.5 @ key.mT).softmax(-1) @ value
    return functional.scaled_dot_product_attention(query, key, value)


class _Layer(nn.Module):
    def __init__(self, config: _Config) -> None:
        super().__init__()
        width, self._heads = config.hidden_size, config.num_attention_heads
        self.norm = nn.LayerNorm(width, config.layer_norm_eps)
        self.query_key_value = nn.Linear(width, 3 * width)
        self.output = nn.Linear(width, width)
        self.feed_forward = _FeedForward(config)

    def forward(self, tokens: Tensor) -> Tensor:
        query, key, value = self.query_key_value(self.norm(tokens)).chunk(3, dim=2)
        tokens = tokens + self.output(_attend(query, key, value, self._heads))
        return tokens + self.feed_forward(tokens)


class _Head(nn.Module):
    """One learned query attends to every token."""

    def __init__(self, config: _Config) -> None:
        super().__init__()
        width, self._heads = config.hidden_size, config.num_attention_heads
        self.probe = nn.Parameter(torch.empty(1, 1, width).uniform_(-1, 1))
        self.query, self.key_value = nn.Linear(width, width), nn.Linear(width, 2 * width)
        self.output = nn.Linear(width, width)
        self.feed_forward = _FeedForward(config)

    def forward(self, tokens: Tensor) -> Tensor:
        """[B, tokens, C] to [B, C]."""
        query = self.query(self.probe).expand(tokens.shape[0], -1, -1)
        key, value = self.key_value(tokens).chunk(2, dim=2)
        pooled = self.output(_attend(query, key, value, self._heads))
        return (pooled + self.feed_forward(pooled))[:, 0]


class _Tower(nn.Module):
    def __init__(self, config: _Config, pooled: bool) -> None:
        super().__init__()
        width, self._patch = config.hidden_size, config.patch_size
        self._side = config.image_size // self._patch
        self.patches = nn.Linear(3 * self._patch**2, width)
        self.positions = nn.Parameter(torch.empty(self._side**2, width).uniform_(-0.1, 0.1))
        self.layers = nn.Sequential(*(_Layer(config) for _ in range(config.num_hidden_layers)))
        self.norm = nn.LayerNorm(width, config.layer_norm_eps)
        self.head = _Head(config) if pooled else None

    def resize(self, side: int) -> None:
        if side != self._side:
            known = as_map(self.positions.detach().float()[None], self._side)
            resized = functional.interpolate(known, (side, side), mode="bicubic")
            self.positions, self._side = nn.Parameter(resized[0].flatten(1).T.contiguous()), side

    def forward(self, pixels: Tensor) -> list[Tensor]:
        side, patch = self._side, self._patch
        whole = pixels[:, :, : side * patch, : side * patch]
        squares = whole.reshape(-1, 3, side, patch, side, patch).permute(0, 2, 4, 1, 3, 5)
        tokens = self.patches(squares.reshape(-1, side * side, 3 * patch * patch))
        tokens = self.norm(self.layers(tokens + self.positions))  # [B, side x side, C]
        return [as_map(tokens, side), *([self.head(tokens)] if self.head else [])]


def _renamed(saved: Tensors, layers: int) -> Tensors:
    """Under our names. The file may also hold the text tower, and may lack the head."""
    theirs = {key.removeprefix("vision_model."): value for key, value in saved.items()}
    if f"encoder.layers.{layers}.mlp.fc1.weight" in theirs:
        raise KeyError(f"layer {layers}, in config.json,")
    state = {"positions": theirs["embeddings.position_embedding.weight"]}
    for kind in ("weight", "bias"):
        names = {"patches": "embeddings.patch_embedding", "norm": "post_layernorm"}
        blocks = [(f"layers.{n}", f"encoder.layers.{n}", "layer_norm2") for n in range(layers)]
        for ours, at, _ in blocks:
            names[f"{ours}.norm"] = f"{at}.layer_norm1"
            names[f"{ours}.output"] = f"{at}.self_attn.out_proj"
            parts = [theirs[f"{at}.self_attn.{part}_proj.{kind}"] for part in "qkv"]
            state[f"{ours}.query_key_value.{kind}"] = torch.cat(parts)
        if "head.probe" in theirs:
            blocks.append(("head", "head", "layernorm"))
            names["head.output"] = "head.attention.out_proj"
            query, *others = theirs[f"head.attention.in_proj_{kind}"].chunk(3)
            state |= {f"head.query.{kind}": query, f"head.key_value.{kind}": torch.cat(others)}
            state["head.probe"] = theirs["head.probe"]
        for ours, at, norm in blocks:
            for number, part in ((0, norm), (1, "mlp.fc1"), (3, "mlp.fc2")):
                names[f"{ours}.feed_forward.{number}"] = f"{at}.{part}"
        state |= {f"{ours}.{kind}": theirs[f"{at}.{kind}"] for ours, at in names.items()}
    state["patches.weight"] = state["patches.weight"].flatten(1)
    return state
