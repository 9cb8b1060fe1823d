"""Vision transformers from the transformers library."""

from typing import NamedTuple

from torch import Tensor, nn

from extract.base.errors import ExtractError
from extract.base.formats import Json
from extract.grid.architecture import Architecture, as_map, of_patches, preprocessing_of
from extract.networks.hub import Repository
from extract.networks.weights import Weights, load_pretrained, quiet_transformers
from extract.settings import GridSettings


class _Family(NamedTuple):
    model: str  # transformers' class for the vision tower alone
    processor: str  # its class that knows what preprocessor_config.json leaves unsaid
    has_pooler: bool = True  # otherwise the pooled vector is the class token
    resizes_on_request: bool = True  # its position embeddings; otherwise it always does


# By `model_type`. Other networks order or mask their tokens in ways that no output reveals.
_FAMILIES = {
    "clip": _Family("CLIPVisionModel", "CLIPImageProcessor"),
    "dinov2": _Family("Dinov2Model", "BitImageProcessor", resizes_on_request=False),
    "dinov2_with_registers": _Family(
        "Dinov2WithRegistersModel", "BitImageProcessor", resizes_on_request=False
    ),
    "vit": _Family("ViTModel", "ViTImageProcessor", has_pooler=False),
}


def architecture(repository: Repository, saved: Json, settings: GridSettings) -> Architecture:
    """`saved` is its config.json. Only classes of the table are used, never code it names."""
    name = str(saved["model_type"]).removesuffix("_vision_model")
    if not (family := _FAMILIES.get(name)):
        raise ExtractError(
            f"{repository.place}: the output of a {name} model cannot be read as a grid; "
            f"transformers' siglip, {', '.join(_FAMILIES)} can, and most of timm's"
        )
    transformers = quiet_transformers()
    kind = getattr(transformers, family.model)
    processing = repository.read_json("preprocessor_config.json")
    with repository.explaining("its configuration"):
        config = kind.config_class.from_dict(saved.get("vision_config", saved))
        processor = getattr(transformers, family.processor).from_dict(processing)
        steps = preprocessing_of(processor).changed(settings)

    def network(weights: Weights) -> nn.Module:
        options = {} if family.has_pooler else {"add_pooling_layer": False}
        model = load_pretrained(kind, config, weights, name, part=True, **options)
        resize = family.resizes_on_request and steps.size != config.image_size
        return _Features(model, steps.size // config.patch_size, resize, settings.pooled)

    return of_patches(name, config, steps, settings.pooled, network)


class _Features(nn.Module):
    def __init__(self, model: nn.Module, side: int, resize: bool, pooled: bool) -> None:
        super().__init__()
        self.model, self._side, self._pooled = model, side, pooled
        self._options = {"interpolate_pos_encoding": True} if resize else {}

    def forward(self, pixels: Tensor) -> list[Tensor]:
        output = self.model(pixels, **self._options)
        tokens, pooled = output.last_hidden_state, output.pooler_output
        maps = [as_map(tokens, self._side)]
        return [*maps, tokens[:, 0] if pooled is None else pooled] if self._pooled else maps
