"""Captions and images in the form that viewer.js shows."""

import base64
import io
from typing import Any

from PIL import Image

from pipelines.captioning.caption import Caption


def describe(caption: Caption) -> dict[str, Any]:
    """As JSON. It is also the HTTP API's reply, whose schema is in server/schema.py."""
    candidates = [
        {"caption": found.text, "logprob": found.logprob, "direction": found.direction}
        | ({} if found.score is None else {"score": found.score})
        for found in caption.candidates
    ]
    described: dict[str, Any] = {**candidates[0], "words": [*caption.words]}
    described["candidates"] = candidates
    if caption.confidence is not None:
        described["confidence"] = caption.confidence
        described["probabilities"] = [round(value, 4) for value in caption.probabilities]
    if looked := caption.attention:
        described["attention"] = {
            "view": looked.view,
            "boxes": looked.boxes.astype(float).round(1).tolist(),
            "weights": looked.weights.astype(float).round(4).tolist(),
        }
        if looked.shape:
            described["attention"]["shape"] = looked.shape
    return described


def thumbnail(picture: Image.Image, side: int) -> str:
    """A `data:` URL of a JPEG, `side` pixels at most, with none of the original's metadata."""
    scale = min(1, side / max(picture.size))
    size = max(1, round(picture.width * scale)), max(1, round(picture.height * scale))
    small = picture.resize(size, Image.Resampling.BICUBIC, reducing_gap=2)  # with no full-size copy
    small.info = {}
    encoded = io.BytesIO()
    small.save(encoded, "JPEG", quality=80, optimize=True)
    return "data:image/jpeg;base64," + base64.b64encode(encoded.getvalue()).decode()
