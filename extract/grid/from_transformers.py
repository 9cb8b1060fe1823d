"""Vision transformers from the transformers library."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from extract.base.errors import ExtractError
from extract.grid.architecture import Outputs, as_map, patch_outputs, preprocessing_of
from extract.networks.hub import Repository
from extract.networks.pretrained import load_pretrained, quiet_transformers
from extract.networks.weights import Weights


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


class TransformersArchitecture:
    def __init__(self, repository: Repository, saved: dict[str, Any]) -> None:
        """`saved` is its config.json. Only classes of the table are used, never code it names."""
        self.name = str(saved["model_type"]).removesuffix("_vision_model")
        if self.name not in _FAMILIES:
            raise ExtractError(
                f"{repository.place}: the output of a {self.name} model cannot be read as a grid; "
                f"transformers' siglip, {', '.join(_FAMILIES)} can, and most of timm's"
            )
        transformers, self._family = quiet_transformers(), _FAMILIES[self.name]
        self._type = getattr(transformers, self._family.model)
        processing = repository.read_json("preprocessor_config.json")
        try:
            self._config = self._type.config_class.from_dict(saved.get("vision_config", saved))
            processor = getattr(transformers, self._family.processor).from_dict(processing)
            self.preprocessing = preprocessing_of(processor)
        except Exception as error:  # transformers' validators raise their own kinds.
            cause = " ".join(str(error).split())
            raise ExtractError(f"{repository.place}: its configuration: {cause}") from error

    def outputs(self, size: int) -> Outputs:
        return patch_outputs(self.name, self._config, size)

    def network(self, weights: Weights, size: int, pooled: bool) -> nn.Module:
        options = {} if self._family.has_pooler else {"add_pooling_layer": False}
        model = load_pretrained(self._type, self._config, weights, self.name, part=True, **options)
        resize = self._family.resizes_on_request and size != self._config.image_size
        return _Features(model, self.outputs(size).side, resize, pooled)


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
