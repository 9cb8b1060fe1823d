"""SigLIP's text tower, which captioning itself never runs."""

import logging
from collections.abc import Sequence

import numpy as np
import torch
from tokenizers import Tokenizer

from extract.base.errors import ExtractError
from extract.base.progress import activity, counted
from extract.networks.hub import Repository
from extract.networks.inference import exact_inference
from extract.networks.weights import load_pretrained, quiet_transformers

logger = logging.getLogger(__name__)

_SENTENCES = 32  # in a batch


class TextTower:
    """Sentences to vectors, in the space of the pooled image vectors."""

    def __init__(self, repository: Repository, device: torch.device | str = "cpu") -> None:
        saved = repository.read_json("config.json")
        if saved.get("model_type") != "siglip":
            raise ExtractError(f"{repository.place}: not a SigLIP model with both of its towers")
        kind = quiet_transformers().SiglipTextModel
        config = kind.config_class.from_dict(saved.get("text_config", {}))
        self._tokenizer = _read_tokenizer(repository, config.max_position_embeddings)
        self._device = device
        weights = repository.weights()
        with activity("Loading SigLIP's text tower"):
            self._network = load_pretrained(kind, config, weights, "siglip", part=True).to(device)

    def __call__(self, sentences: Sequence[str]) -> np.ndarray:
        """[sentences, width] float32."""
        # It learned from lower-case text. A lone surrogate, which JSON allows, is no text.
        texts = [text.lower().encode(errors="replace").decode() for text in sentences]
        encoded = self._tokenizer.encode_batch(texts)
        if cut := sum(bool(sentence.overflowing) for sentence in encoded):
            logger.warning(
                "SigLIP reads only the first %d tokens of %d caption(s)", len(encoded[0]), cut
            )
        ids = torch.tensor([sentence.ids for sentence in encoded])  # [sentences, length]
        distinct, places = ids.unique(dim=0, return_inverse=True)
        batches = counted(distinct.split(_SENTENCES), "Encoding the captions", unit="batches")
        with exact_inference():
            vectors = [self._network(ids.to(self._device)).pooler_output for ids in batches]
        return torch.cat(vectors).cpu()[places].numpy()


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
