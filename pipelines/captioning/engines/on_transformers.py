"""Any image-to-text model of the transformers library: `--run hf:NAME`."""

import logging
import re
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal

import torch
from PIL import Image, ImageOps

from captioner.decoding.settings import DecodeSettings
from captioner.decoding.steering import Steering
from captioner.devices import autocast_dtype, pick_device, seeded
from extract.base.errors import CaptionerError, SettingsError, examples
from extract.base.memory import explaining_memory
from extract.base.settings import require, with_changes
from extract.networks.inference import exact_inference
from extract.networks.pretrained import Pretrained
from extract.networks.weights import quiet_transformers
from pipelines.captioning.caption import Candidate, Caption
from pipelines.captioning.engines.interface import Engine, EngineOptions, Pending, flags_given

logger = logging.getLogger(__name__)

_INSTRUCTION = "Write a short caption for this photo."
# By `model_type`, for those that follow no instructions. None takes no prompt at all.
_PROMPTS = {
    "blip": "",
    "blip-2": "",
    "florence2": "<CAPTION>",
    "git": "",
    "kosmos-2": "An image of",
    "paligemma": "caption en",
    "pix2struct": "",
    "vision-encoder-decoder": None,
}
_DECODING = {
    *("method", "beam", "samples", "temperature", "top_k", "top_p"),
    *("max_words", "length_penalty", "block_trigrams"),
}
_LONGEST_SIDE = 2048  # of a picture that waits for its batch
_SPARE_TOKENS = 3  # one to show that an answer goes on, and any start and end that a model forces
# Not the full stop of an initial, a title or a list's number.
_SENTENCE_END = re.compile(
    r"(?<!\b[A-Z])(?<!\b(?:Mr|Ms|Dr|St|Mt|vs))(?<!\bMrs)(?<![.:] \d)[.!?…।؟]+[\"'”’)]*(?= |$)"
    r"|[。！？][」』”]*"
)
_CLAUSE_END, _WORD_END = re.compile(r"(?=[,;:] |[，、；])"), re.compile(r"(?= )")


@dataclass(frozen=True)
class Settings:
    decode: DecodeSettings
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    batch_size: int = 0  # 0 suits the device
    tiles: bool = False  # let a model that can cut a picture into tiles do so

    def __post_init__(self) -> None:
        require(self.batch_size >= 0, "batch_size must not be negative")


class TransformersEngine(Engine):
    can_use_gpu = True

    def __init__(self, name: str, options: EngineOptions) -> None:
        changes = {
            f"decode.{key}" if key in _DECODING else key: value
            for key, value in (options.get("settings") or {}).items()
        }
        foreign = [k for k in changes if "." in k and k.removeprefix("decode.") not in _DECODING]
        if foreign := flags_given(options, "prompt") + foreign:
            raise SettingsError(f"{foreign[0]} is for our own models, and {name} is not one")
        usual = DecodeSettings(beam=1, max_words=75, length_penalty=1.0)
        self._settings, self._source = (
            with_changes(Settings(usual), changes),
            Pretrained.named(name),
        )
        self._type = self._source.read_json("config.json").get("model_type", "")
        prompt = _PROMPTS.get(self._type, _INSTRUCTION)
        if prompt is None and options.get("prompt"):
            raise SettingsError(f"{name}: takes no prompt; drop --prompt")
        self._prompt = options.get("prompt") or prompt
        self.models, self.most_candidates = [name], self._settings.decode.hypotheses
        self._broken: list[str] = []  # images of which not one whole sentence fitted

    def fingerprint(self) -> dict[str, str]:
        settings, source = self._settings, self._source
        return {
            "run 1": source.place if source.revision else "a folder",
            "revision": source.version(),
            "--prompt": self._prompt or "",
            **{f"decode.{key}": str(getattr(settings.decode, key)) for key in sorted(_DECODING)},
            "precision": settings.precision,
            "tiles": str(settings.tiles),
        }

    def check(self) -> None:
        """Without the network, which may fit only on the workers' cards."""
        source, known = self._source, quiet_transformers().MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        if type(source.open("AutoConfig")) not in known:
            raise CaptionerError(
                f"{self.models[0]}: a {self._type} model does not turn images into text; "
                "name one that does, such as hf:HuggingFaceTB/SmolVLM-256M-Instruct"
            )
        if self._prompt is None:  # Its two halves come from two models, and share no processor.
            self._processor = source.open("AutoImageProcessor")
            self._tokenizer = source.open("AutoTokenizer")
        else:
            self._processor = source.open("AutoProcessor")
        with source.explaining("its processor does not take a picture with this --prompt"):
            if self._prompt is not None:
                self._tokenizer = self._processor.tokenizer
                self._tokenizer.padding_side = "left"
                for switch in ("do_image_splitting", "crop_to_patches"):
                    if hasattr(images := self._processor.image_processor, switch):
                        setattr(images, switch, self._settings.tiles)
            self._inputs([Image.new("RGB", (64, 48))])
        source.weights()
        self.batch_size = self._settings.batch_size or 4

    def load(self, device: str) -> None:
        self._device, precision = pick_device(device), self._settings.precision
        self.check()
        on_cpu = self._device.type == "cpu"
        self.batch_size = self._settings.batch_size or (4 if on_cpu else 16)
        usual = (autocast_dtype(self._device, "auto") or torch.float32) if on_cpu else None
        dtype = usual if precision == "auto" else getattr(torch, precision)
        with explaining_memory("name a smaller model, or pass --set precision=bfloat16"):
            network = self._source.network("AutoModelForImageTextToText", dtype)
            self._network = network.to(self._device)
        added = self._tokenizer.added_tokens_decoder
        self._special = {*self._tokenizer.all_special_ids, *(i for i in added if added[i].special)}
        ends = network.generation_config.eos_token_id
        self._special.update(ends if isinstance(ends, list) else [ends])

    def prepare(self, picture: Image.Image) -> Image.Image:
        is_large = max(picture.size) > _LONGEST_SIDE
        return ImageOps.contain(picture, (_LONGEST_SIDE,) * 2) if is_large else picture

    def captions(self, images: list[Pending], attention: bool, steering: Steering) -> list[Caption]:
        if flags := sorted(steering.flags().keys() - {"--prefix", "--suffix"}):
            raise SettingsError(f"{flags[0]} is for our own models, and this is not one")
        advice = f"lower --set batch_size (now {self.batch_size}), or name a smaller model"
        with explaining_memory(advice), self._source.explaining("cannot caption"):
            answers = self._generate([image.inputs for image in images])
        captions, each = [], self.most_candidates
        for number, image in enumerate(images):
            found = [*map(self._text, answers[number * each : (number + 1) * each])]
            if not found[0][1]:
                self._broken.append(image.name)
            candidates = tuple(dict.fromkeys(Candidate(text) for text, _ in found))
            captions.append(Caption(candidates[0].text, candidates=candidates))
        return captions

    def seeded(self, seed: int) -> AbstractContextManager[None]:
        return seeded(seed, self._device)

    def report(self) -> None:
        if broken := self._broken:
            logger.warning(
                "%d caption(s) had no whole sentence within decode.max_words=%d, and end at a "
                "clause or a word: %s",
                *(len(broken), self._settings.decode.max_words, examples(broken)),
            )
        self._broken = []

    def _inputs(self, pictures: list[Image.Image]) -> Any:
        processor, text = self._processor, self._prompt
        given: dict[str, Any] = {"images": pictures}
        if getattr(processor, "chat_template", None):
            content = [{"type": "image"}, {"type": "text", "text": text}]
            text = processor.apply_chat_template(
                [{"role": "user", "content": content}], add_generation_prompt=True, tokenize=False
            )
            given["images"] = [[picture] for picture in pictures]
            if (start := self._tokenizer.bos_token) and text.startswith(start):
                given["add_special_tokens"] = False
        elif text and self._type == "git":  # Its tokenizer would end the sentence.
            text, given["add_special_tokens"] = self._tokenizer.cls_token + text, False
        if text:
            given |= {"text": [text] * len(pictures), "padding": True}
        return processor(**given, return_tensors="pt")

    def _generate(self, pictures: list[Image.Image]) -> list[list[int]]:
        """Each picture's answers in turn, without the prompt."""
        decode, lengths = self._settings.decode, []

        def note_length(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            """Models differ in how much of a prompt they repeat. Their first step shows it."""
            lengths.append(ids.shape[1])
            return scores

        sampling = {key: getattr(decode, key) for key in ("temperature", "top_k", "top_p")}
        inputs = self._inputs(pictures).to(device=self._device, dtype=self._network.dtype)
        with exact_inference():
            written = self._network.generate(
                **inputs,
                **(sampling if decode.method == "sample" else {}),
                **({"no_repeat_ngram_size": 3} if decode.block_trigrams else {}),
                do_sample=decode.method == "sample",
                num_beams=decode.beam if decode.method == "beam" else 1,
                num_return_sequences=decode.hypotheses,
                length_penalty=decode.length_penalty,
                max_new_tokens=decode.max_words + _SPARE_TOKENS,
                return_dict_in_generate=False,
                logits_processor=quiet_transformers().LogitsProcessorList([note_length]),
            )
        return written[:, lengths[0] :].tolist()

    def _text(self, ids: list[int]) -> tuple[str, bool]:
        """On one line, and whether it ends where a sentence does."""
        ids, limit = [i for i in ids if i not in self._special], self._settings.decode.max_words
        text, allowed = (" ".join(self._tokenizer.decode(i).split()) for i in (ids, ids[:limit]))
        return (text, True) if len(ids) <= limit else shortened(text, len(allowed))


def shortened(text: str, length: int) -> tuple[str, bool]:
    """The start of an unfinished text, and whether that is of whole sentences."""
    for boundary in (_SENTENCE_END, _CLAUSE_END, _WORD_END):
        if ends := [found.end() for found in boundary.finditer(text) if 0 < found.end() <= length]:
            return text[: ends[-1]], boundary is _SENTENCE_END
    return text[:length].rstrip("\N{REPLACEMENT CHARACTER}"), False
