"""CLIPScore and RefCLIPScore (Hessel et al. 2021), by any CLIP or SigLIP."""

from collections.abc import Callable, Sequence
from itertools import islice
from statistics import fmean, harmonic_mean
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torchvision.transforms import InterpolationMode, functional

from captioner.metrics.contract import ImageSet, NBest, Scorer, Scores
from extract.networks.inference import exact_inference, normalised
from extract.networks.text_tower import unit_length
from extract.networks.weights import load_pretrained, quiet_transformers
from extract.store import FeatureStore
from pipelines.siglip.agreement import Siglip

_PROMPT, _SCALE = "A photo depicts ", 2.5


class Clip(Siglip):
    """2.5 times the cosine of caption and image; and, where there are references, its harmonic
    mean with the caption's cosine to the nearest one. Only the paper's model gets its names.
    """

    name, default_model = "clip", "openai/clip-vit-base-patch32"

    def prepare(self, scored: ImageSet) -> Scorer:
        (vectors, _), tower = self._image_vectors(scored), self._text_tower
        key = "CLIPScore" if self._repository.place == self.default_model else "Agreement"
        about = {"clip_model": self._model, "clip_weights": self._repository.weights().digest}
        references = {}  # [references, width]
        if all(image.captions for image in scored.images):
            rows = iter(tower([_PROMPT + text for i in scored.images for text in i.captions]))
            references = {
                i.image_id: unit_length([*islice(rows, len(i.captions))]) for i in scored.images
            }

        def score(captions: NBest) -> Scores:
            texts = unit_length(tower([_PROMPT + best for best, *_ in captions.values()]))
            per_image = {}
            for image, text in zip(captions, texts, strict=True):
                row = per_image[image] = {key: _SCALE * max(0.0, float(text @ vectors[image]))}
                if references:
                    nearest = max(0.0, float((references[image] @ text).max()))
                    row[f"Ref{key}"] = float(harmonic_mean([row[key], nearest]))
            overall = {name: fmean(each[name] for each in per_image.values()) for name in row}
            return Scores(overall, per_image, summary=about)

        return score

    def _stored_vectors(self, store: FeatureStore, keys: Any) -> dict[Any, Any]:
        """A store's CLIP vectors are of the whole picture, and not of the paper's central crop."""
        return {} if self._text_tower.is_clip else super()._stored_vectors(store, keys)

    def _image_tower(self) -> tuple[Callable[[Image], Any], Callable[[Sequence[Any]], Any]]:
        if not self._text_tower.is_clip:
            return super()._image_tower()
        saved, library = self._repository.read_json("config.json"), quiet_transformers()
        config = (whole := library.CLIPConfig.from_dict(saved)).vision_config
        config.projection_dim, size = whole.projection_dim, config.image_size
        kind, weights = library.CLIPVisionModelWithProjection, self._repository.weights()
        network = load_pretrained(kind, config, weights, "clip", part=True).to(self._device)
        steps = self._repository.read_json("preprocessor_config.json")

        def crop(picture: Image) -> np.ndarray:
            smaller = functional.resize(picture, size, InterpolationMode.BICUBIC)
            return np.asarray(functional.center_crop(smaller, size))

        def run(crops: Sequence[np.ndarray]) -> np.ndarray:
            pixels = torch.from_numpy(np.stack(crops)).to(self._device)
            with exact_inference():
                found = network(normalised(pixels, steps["image_mean"], steps["image_std"]))
            return found.image_embeds.cpu().numpy()

        return crop, run
