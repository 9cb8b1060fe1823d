"""The same work by ImageCaptioning.pytorch, imported unchanged from the user's checkout."""

import functools
import importlib
import json
import math
import sys
from argparse import Namespace
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.speed import workload
from benchmarks.speed.contestant import Done, Setup, Work

_SIZES = {
    "updown": {"input_encoding_size": 1000, "rnn_size": 1000, "num_layers": 2},
    "transformer": {"input_encoding_size": 512, "rnn_size": 2048, "num_layers": 6},
}


def training(setup: Setup, model: str, stage: str, precision: str, cached: bool = False) -> Work:
    captions = workload.captions(setup)
    network, options = _model(setup, model, cached)
    loss_of = _import(setup, "captioning.modules.loss_wrapper").LossWrapper(network, options)
    optimiser = torch.optim.Adam(network.parameters(), 1e-6)
    forced = _ForcedLengths(network) if stage == "scst" else None
    if forced:
        _rewards(setup, captions)
    prepared = [_padded(setup, workload.batch_of(number)) for number in range(20)]

    def step(number: int) -> Done:
        number %= len(prepared)
        images = [captions[n] for n in workload.batch_of(number)]
        means, features, present = prepared[number]
        references = np.stack([_ids(image) for image in images])  # [images, sentences, words]
        labels = torch.from_numpy(np.pad(references, ((0, 0), (0, 0), (1, 1)))).to(setup.device)
        masks = (torch.arange(labels.shape[2]).to(labels) < (labels > 0).sum(2, True) + 2).float()
        if forced:
            forced.expect(*(workload.sampled_lengths(images, n) for n in (1, workload.SENTENCES)))
        network.train()
        optimiser.zero_grad()
        batch = means, features, labels, masks, present, references, torch.arange(len(images))
        with torch.autocast(setup.device, torch.bfloat16, precision == "bfloat16"):
            loss = loss_of(*batch, stage == "scst", False, False)["loss"]
        loss.backward()
        torch.nn.utils.clip_grad_value_(network.parameters(), 0.1)
        optimiser.step()
        loss.item()
        words = forced.written if forced else labels
        return Done(len(images), [int((words > 0).sum()) + len(images) * workload.SENTENCES])

    return step


def beam_search(setup: Setup, model: str, cached: bool = False) -> Work:
    network, _ = _model(setup, model, cached)
    captions, forced = workload.captions(setup), _ForcedLengths(network.eval())
    padded = functools.cache(functools.partial(_padded, setup))

    @torch.no_grad()
    def decode(images: range) -> list[int]:
        forced.expect(workload.beam_lengths([captions[n] for n in images]))
        options = {"beam_size": workload.BEAM, "sample_n": 1}
        words, _ = network(*padded(images), opt=options, mode="sample")
        return (words > 0).sum(1).tolist()

    return workload.at_best_batch_size(setup, decode)


def reward(setup: Setup) -> Work:
    captions = workload.training_set(setup)
    rewards, options = _rewards(setup, captions), _options(setup, "updown", cached=False)
    width, batches = workload.DECODED_WORDS, []
    for number in range(500 // workload.BATCH):
        images = [captions[n] for n in workload.batch_of(number)]
        found = torch.from_numpy(np.stack([_ids(workload.candidates(i), width) for i in images]))
        references = [_ids(image, width) for image in images]
        batches.append((found[:, -1], references, found[:, :-1].flatten(0, 1), options))

    def work(_: int) -> Done:
        gains = [rewards.get_self_critical_reward(*batch)[:, 0] for batch in batches]
        return Done(len(batches) * workload.BATCH, [float(np.abs(gains).sum())])

    return work


def reading(setup: Setup, compressed: bool) -> Work:
    """Its own loader and four workers. Its conversion script writes compressed files."""
    folder = Path(setup.scratch) / f"npz-{compressed}"
    folder.mkdir()
    for image in range(workload.READ_IMAGES):
        (np.savez_compressed if compressed else np.savez)(
            folder / f"{image}.npz", feat=workload.regions(image)
        )
    listing = folder / "images.json"
    images = [{"id": image, "split": "train"} for image in range(workload.READ_IMAGES)]
    listing.write_text(json.dumps({"images": images}))
    options = Namespace(input_json=str(listing), input_label_h5="none", use_fc=False)
    options.batch_size, options.seq_per_img = workload.BATCH, workload.SENTENCES
    options.input_fc_dir = options.input_att_dir = options.input_box_dir = str(folder)
    loader = _import(setup, "captioning.data.dataloader").DataLoader(options)

    def work(_: int) -> Done:
        batches = (loader.get_batch("train") for _ in range(len(images) // workload.BATCH))
        return Done(len(images), [sum(int(batch["att_masks"].sum()) for batch in batches)])

    return work


def _import(setup: Setup, module: str) -> Any:
    sys.path[:0] = [setup.peer, str(Path(setup.peer) / "cider")]
    sys.dont_write_bytecode = True
    sys.modules["transformers"] = None  # type: ignore[assignment]  # for BERT; it would add memory
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        sys.exit(f"{setup.peer}: {error}; it needs its cider submodule, six and lmdbdict")


def _options(setup: Setup, model: str, cached: bool) -> Namespace:
    return Namespace(
        **_SIZES[model] | ({"input_encoding_size": 32, "rnn_size": 32} if setup.tiny else {}),
        caption_model=model,
        cached_transformer=cached,
        vocab_size=workload.TOKENS - 1,
        vocab={str(n): f"w{n}" for n in range(1, workload.TOKENS)},
        fc_feat_size=workload.FEATURE_WIDTH,
        att_feat_size=workload.FEATURE_WIDTH,
        att_hid_size=512,
        drop_prob_lm=0.5,
        max_length=workload.DECODED_WORDS,
        label_smoothing=0,
        use_ppo=0,
        structure_loss_type="seqnll",
        sc_sample_method="greedy",
        sc_beam_size=1,
        train_sample_method="sample",
        train_beam_size=1,
        train_sample_n=workload.SENTENCES,
        cider_reward_weight=1,
        bleu_reward_weight=0,
    )


def _model(setup: Setup, model: str, cached: bool) -> tuple[Any, Namespace]:
    options = _options(setup, model, cached)
    return _import(setup, "captioning.models").setup(options).to(setup.device), options


def _rewards(setup: Setup, captions: list[list[workload.Words]]) -> Any:
    """Its rewards module, with the frequencies that it would read from a pickle."""
    cider = _import(setup, "pyciderevalcap.ciderD.ciderD").CiderD()
    scorer = cider.cider_scorer
    scorer.document_frequency = defaultdict(float)
    for image in captions:
        scorer.cook_append(None, [" ".join(map(str, (*words, 0))) for words in image])
        scorer.compute_doc_freq()
        scorer.clear()
    scorer.df_mode, scorer.ref_len = "stored", math.log(len(captions))
    rewards = _import(setup, "captioning.utils.rewards")
    rewards.CiderD_scorer = cider
    return rewards


def _ids(sentences: list[workload.Words], width: int = workload.MAX_WORDS) -> np.ndarray:
    return np.array([words + (0,) * (width - len(words)) for words in sentences])


def _padded(setup: Setup, images: range) -> list[torch.Tensor]:
    """Means [images, 2048], regions [images, most, 2048] and their mask [images, most]."""
    regions = [torch.from_numpy(workload.regions(image)) for image in images]
    pad = functools.partial(torch.nn.utils.rnn.pad_sequence, batch_first=True)
    means = torch.stack([rows.mean(0) for rows in regions])
    tensors = means, pad(regions), pad([torch.ones(len(rows)) for rows in regions])
    return [tensor.to(setup.device) for tensor in tensors]


class _ForcedLengths:
    """Makes each search in turn end its rows after the given numbers of words."""

    def __init__(self, network: Any) -> None:
        self._searches: list[list[int]] = []
        self._left = self.written = torch.empty(0)
        sample = network._sample

        def forced_sample(*arguments: Any, **options: Any) -> Any:
            self._left = torch.tensor(self._searches.pop(0), device=arguments[0].device)
            self.written, log_probs = sample(*arguments, **options)
            return self.written, log_probs

        network._sample = forced_sample
        output = network.model.generator.proj if hasattr(network, "model") else network.logit
        output.register_forward_hook(self._force)

    def expect(self, *searches: list[int]) -> None:
        self._searches = list(searches)

    def _force(self, _layer: Any, _inputs: Any, logits: torch.Tensor) -> None:
        left = self._left[:: len(self._left) // len(logits)]  # a beam starts with one row an image
        logits.data[:, 0] = torch.where(left > 0, -1e4, 100)
        self._left = self._left - 1
