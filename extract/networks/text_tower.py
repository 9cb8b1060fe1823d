"""The text tower of SigLIP or of CLIP, which captioning itself never runs."""

import logging
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from tokenizers import Tokenizer

from extract.base.errors import ExtractError, SettingsError
from extract.base.progress import activity, counted
from extract.networks.hub import Repository
from extract.networks.inference import exact_inference
from extract.networks.weights import load_pretrained, quiet_transformers
from extract.store import ViewInfo

logger = logging.getLogger(__name__)

_SENTENCES = 32  # in a batch


class TextTower:
    """Sentences to vectors, in the space of the pooled image vectors."""

    def __init__(self, repository: Repository, device: torch.device | str = "cpu") -> None:
        saved = repository.read_json("config.json")
        if (family := saved.get("model_type")) not in ("siglip", "clip"):
            raise ExtractError(f"{repository.place}: not a SigLIP or CLIP with both of its towers")
        library, self.is_clip = quiet_transformers(), family == "clip"
        kind = library.CLIPTextModelWithProjection if self.is_clip else library.SiglipTextModel
        config = (whole := library.CONFIG_MAPPING[family].from_dict(saved)).text_config
        if self.is_clip:
            config.projection_dim = whole.projection_dim
        self._tokenizer = _read_tokenizer(repository, config.max_position_embeddings)
        self._device = device
        weights = repository.weights()
        with activity("Loading the text tower"):
            self._network = load_pretrained(kind, config, weights, family, part=True).to(device)

    @classmethod
    def of_view(cls, view: ViewInfo, device: torch.device | str = "cpu") -> "TextTower":
        """The one that was trained together with the image tower which made a store's view."""
        if view.identity.get("backbone") == "siglip" and (place := view.provenance.get("backbone")):
            repository = Repository.at(place, view.provenance.get("revision", ""))
            if repository.weights().digest == view.identity["weights"]:
                return cls(repository, device)
        raise SettingsError(
            "comparing text with pictures needs a view from a SigLIP's own weights, with both of "
            "its towers at hand, as `extract --preset modern` makes"
        )

    def __call__(self, sentences: Sequence[str]) -> np.ndarray:
        """[sentences, width] float32."""
        # It learned from lower-case text. A lone surrogate, which JSON allows, is no text.
        texts = [text.lower().encode(errors="replace").decode() for text in sentences]
        encoded = self._tokenizer.encode_batch(texts)
        if cut := sum(bool(sentence.overflowing) for sentence in encoded):
            logger.warning(
                "the model reads only the first %d tokens of %d caption(s)", len(encoded[0]), cut
            )
        ids = torch.tensor([sentence.ids for sentence in encoded])  # [sentences, length]
        distinct, places = ids.unique(dim=0, return_inverse=True)
        batches = counted(distinct.split(_SENTENCES), "Encoding the captions", unit="batches")
        with exact_inference():
            outputs = (self._network(ids.to(self._device)) for ids in batches)
            vectors = [out.text_embeds if self.is_clip else out.pooler_output for out in outputs]
        return torch.cat(vectors).float().cpu()[places].numpy()


def unit_length(vectors: ArrayLike) -> np.ndarray:
    """[..., width] float32."""
    rows = np.asarray(vectors, np.float32)
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


def _read_tokenizer(repository: Repository, length: int) -> Tokenizer:
    """SigLIP pools its last position and masks nothing, so every sentence is padded in full."""
    path = repository.file("tokenizer.json")
    padding = repository.read_json("tokenizer_config.json").get("pad_token", "")
    try:
        tokenizer = Tokenizer.from_file(str(path))
        tokenizer.enable_padding(pad_id=tokenizer.token_to_id(padding), length=length)
    except Exception as error:  # The library raises plain Exceptions.
        raise ExtractError(f"{path}: not a tokenizer with a padding token ({error})") from error
    tokenizer.enable_truncation(length)
    return tokenizer
