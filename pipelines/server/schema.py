"""What the API takes and gives. These descriptions are its OpenAPI documentation."""

from typing import Any

from pydantic import BaseModel, Field

from captioner.decoding.steering import Steering

_FILE = {"type": "string", "format": "binary"}

UPLOAD_BODY = {
    "required": True,
    "description": "One image file: the whole body, or the only file of a form.",
    "content": {
        "application/octet-stream": {"schema": _FILE},
        "multipart/form-data": {
            "schema": {"type": "object", "properties": {"image": _FILE}, "required": ["image"]}
        },
    },
}


class Limits(BaseModel, frozen=True, extra="forbid"):
    upload_bytes: int = Field(default=20_000_000, gt=0, description="The largest request body.")
    upload_seconds: float = Field(default=60, gt=0, description="How long it may take to arrive.")
    queue: int = Field(default=32, gt=0, description="Requests in hand at once, uploads included.")


class Extras(BaseModel, extra="forbid"):
    attention: bool = False
    preview: bool = False
    prefix: str = Field(default="", description="Pasted before the caption.")
    suffix: str = Field(default="", description="Pasted after it.")
    start_with: str = Field(default="", description="An opening that the model continues.")
    require: list[str] = Field(default=[], description="Words or phrases that it must have.")
    ban: list[str] = Field(default=[], description="Words or phrases that it must not have.")

    def steering(self) -> Steering:
        return Steering(self.prefix, self.suffix, self.start_with, self.require, self.ban)


class Info(BaseModel):
    models: list[str] = Field(description="One, or the members of an ensemble.")
    stages: list[str] = Field(description="Which weights each one has: xe or scst.")
    batch_size: int = Field(description="The most requests that are computed together.")
    queued: int = Field(description="Requests in hand now.")
    limits: Limits


class Sentence(BaseModel):
    """What the model cannot give is absent."""

    caption: str
    logprob: float | None = Field(None, description="Natural logarithm, the end token included.")
    direction: str | None = Field(None, description="Of its decoder: forward or backward.")
    score: float | None = Field(default=None, description="By which the candidates were ranked.")


class Name(BaseModel):
    name: str
    score: float = Field(description="How well it fits the picture; higher is better.")


class AttentionMap(BaseModel):
    """The decoder's attention, which need not lie on the thing that a word names."""

    view: str = Field(description="The name of the view that the weights are over.")
    shape: tuple[int, int] | None = Field(
        default=None, description="For a grid: its rows and columns. The boxes go row by row."
    )
    boxes: list[tuple[float, float, float, float]] = Field(
        description="x1, y1, x2, y2 of each region or grid cell, in pixels of the upright image."
    )
    weights: list[list[float]] = Field(
        description="For each of `words`, a weight for each box. A row sums to 1, bar rounding."
    )


class CaptionReply(Sentence):
    words: list[str] = Field(description="In reading order, whichever decoder wrote them.")
    probabilities: list[float] | None = Field(default=None, description="Of each of `words`.")
    confidence: float | None = Field(default=None, description="From 0 to 1, whatever the length.")
    candidates: list[Sentence] = Field(description="Every direction's sentences, best first.")
    names: list[Name] | None = Field(default=None, description="Of things in it, best first.")
    needs_review: bool | None = Field(default=None, description="Whether a person should check it.")
    width: int = Field(description="Of the upright image.")
    height: int
    attention: AttentionMap | None = Field(default=None, description="With `attention=true`.")
    preview: str | None = Field(
        default=None, description="With `preview=true`: the upright image, small, as a data URL."
    )


class Problem(BaseModel):
    detail: str = Field(description="One line that gives the cause.")


REFUSALS: dict[int | str, dict[str, Any]] = {
    status: {"model": Problem, "description": description}
    for status, description in {
        400: "The request holds no file, or several.",
        403: "The `Host` or the `Origin` is another site's.",
        408: "The upload took too long.",
        413: "The upload is too large.",
        422: "The file is not a usable image, or a parameter is wrong.",
        500: "The model failed on this image.",
        503: "The queue is full, or the server is stopping; `Retry-After` says when to try again.",
    }.items()
}
