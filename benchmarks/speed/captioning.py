"""From JPEGs to captions: the bundled model, and BLIP-base as `transformers` runs it."""

import json
from pathlib import Path

import torch
from PIL import Image

from benchmarks.speed.contestant import Done, Setup, Work
from benchmarks.speed.photographs import photographs
from captioner import Captioner
from extract.base.memory import keep_freed_memory

_IMAGES = 200
_BLIP_IMAGES = 12  # a steady rate needs no more
_BLIP_BATCH = 4
_LENGTHS_NAME = "lengths.json"


def everyday(setup: Setup, precision: str) -> Work:
    """It must be prepared before `blip`, which writes as many words."""
    keep_freed_memory()
    captioner = Captioner.load(device=setup.device, settings={"precision": precision})
    paths = photographs(setup)[:_IMAGES]
    lengths = [len(caption.words) for caption in captioner.caption_all(paths[:_BLIP_IMAGES])]
    (Path(setup.scratch) / _LENGTHS_NAME).write_text(json.dumps(lengths))
    return lambda number: Done(len([*captioner.caption_all(paths if number else paths[:1])]))


def blip(setup: Setup, precision: str) -> Work:
    """With seeded weights, so each batch is made to end where our longest caption of it does."""
    from transformers import BlipConfig, BlipForConditionalGeneration, BlipImageProcessor

    torch.manual_seed(0)
    config = BlipConfig(text_config={"num_attention_heads": 12})  # as in the published captioner
    model, processor = BlipForConditionalGeneration(config), BlipImageProcessor()
    model.eval().to(setup.device, getattr(torch, precision))
    lengths = json.loads((Path(setup.scratch) / _LENGTHS_NAME).read_text())
    paths = photographs(setup)[: len(lengths)]

    @torch.inference_mode()
    def work(number: int) -> Done:
        starts = range(0, len(paths) if number else 1, _BLIP_BATCH)
        batches = [slice(start, start + _BLIP_BATCH) for start in starts]
        for batch in batches:
            pictures = [Image.open(path).convert("RGB") for path in paths[batch]]
            pixels = processor(pictures, return_tensors="pt")["pixel_values"]
            pixels = pixels.to(setup.device, model.dtype)
            tokens = max(lengths[batch]) + 1
            model.generate(pixels, num_beams=3, min_new_tokens=tokens, max_new_tokens=tokens)
        return Done(sum(len(paths[batch]) for batch in batches))

    return work
