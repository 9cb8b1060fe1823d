"""SigLIP's text tower: sentences to vectors, in the space of its pooled image vectors."""

import logging
from collections.abc import Sequence

import numpy as np
import torch
from tokenizers import Tokenizer

from extract.base.errors import ExtractError
from extract.base.progress import activity, counting
from extract.networks.hub import Repository
from extract.networks.inference import exact_inference
from extract.networks.pretrained import load_pretrained, quiet_transformers

logger = logging.getLogger(__name__)

_BATCH = 32


class TextTower:
    def __init__(self, repository: Repository, device: torch.device) -> None:
        saved = repository.read_json("config.json")
        if saved.get("model_type") != "siglip":
            raise ExtractError(f"{repository.place}: not a SigLIP model with both of its towers")
        kind = quiet_transformers().SiglipTextModel
        config = kind.config_class.from_dict(saved.get("text_config", {}))
        self._length, self._device = config.max_position_embeddings, device
        self._tokenizer = _read_tokenizer(repository, self._length)
        weights = repository.weights()
        with activity("Loading SigLIP's text tower"):
            self._network = load_pretrained(kind, config, weights, "siglip", part=True).to(device)

    def __call__(self, sentences: Sequence[str]) -> np.ndarray:
        """[sentences, width] float32."""
        # It learned from lower-case text. A lone surrogate, which JSON allows, is no text.
        texts = [text.lower().encode(errors="replace").decode() for text in sentences]
        distinct = [*dict.fromkeys(texts)]
        encoded = dict(zip(distinct, self._tokenizer.encode_batch(distinct), strict=True))
        if cut := sum(bool(encoded[text].overflowing) for text in texts):
            logger.warning(
                "SigLIP reads only the first %d tokens of %d caption(s)", self._length, cut
            )
        vectors: dict[str, np.ndarray] = {}
        with (
            exact_inference(),
            counting("Encoding the captions", len(distinct), "captions") as task,
        ):
            for start in range(0, len(distinct), _BATCH):
                batch = distinct[start : start + _BATCH]
                ids = torch.tensor([encoded[text].ids for text in batch], device=self._device)
                pooled = self._network(ids).pooler_output  # [batch, width]
                vectors.update(zip(batch, pooled.cpu().numpy(), strict=True))
                task.advance(len(batch))
        return np.stack([vectors[text] for text in texts])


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
