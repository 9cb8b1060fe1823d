"""A search captured as two CUDA graphs, so that a step is one launch.

The first graph prepares the weights, starts the search and takes one step. The second takes any
later step, and leaves its results where it found its inputs. They read the parameters themselves
and a copy of the contexts, so they serve every batch of one shape, whatever training does to the
weights in between.
"""

import dataclasses
import itertools
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from contextvars import Context
from typing import Any

import torch
from torch import Tensor, nn

from captioner.decoding.ensemble import Ensemble, map_tensors
from captioner.decoding.search import Search, begin, finish
from captioner.decoding.settings import DecodeSettings
from captioner.models.fast.linear import repeated_calls
from extract.base.errors import SettingsError

MOST_KEPT = 16  # searches for each model; each keeps a copy of its batch's contexts

_kept: weakref.WeakKeyDictionary[nn.Module, dict[Hashable, "_Captured"]]
_kept = weakref.WeakKeyDictionary()
_lock = threading.Lock()  # A model's graphs share their memory, so one search runs at a time.


def replay(ensembles: Sequence[Ensemble], settings: DecodeSettings) -> tuple[Tensor, Tensor]:
    """What `begin(ensembles, settings).run()` gives."""
    first, inputs = ensembles[0], []

    def layout(tensor: Tensor) -> Hashable:
        inputs.append(tensor)
        return tensor.shape, tensor.dtype

    contexts = [[context for _, context in ensemble.members] for ensemble in ensembles]
    key = (
        settings,
        repr(map_tensors(layout, contexts)),
        tuple((ensemble.direction, ensemble.images) for ensemble in ensembles),
        tuple(map(_identity, first.models)),
        torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
        torch.is_inference_mode_enabled(),
    )
    with _lock, torch.cuda.device(first.device):
        kept = _kept.setdefault(first.models[0], {})
        captured = kept.pop(key, None)
        if captured is None:
            sibling = next(iter(kept.values()), None)
            # Samples must not depend on which graphs were there already. In an empty context,
            # no layer finds weights that the caller holds only for now.
            with torch.random.fork_rng([first.device]):
                captured = Context().run(_Captured, ensembles, settings, sibling)
        kept[key] = captured  # the most recently used, last
        if len(kept) > MOST_KEPT:
            del kept[next(iter(kept))]
        return captured.run(inputs)


class _Captured:
    def __init__(
        self, ensembles: Sequence[Ensemble], settings: DecodeSettings, sibling: "_Captured | None"
    ) -> None:
        """It works in `sibling`'s memory, since a search needs nothing that an earlier one left."""
        self._inputs: list[Tensor] = []
        copies = [_with_contexts(self._copy, ensemble) for ensemble in ensembles]

        def begin_afresh() -> Search:
            """In new containers: a `Packing` caches what it derives from its index."""
            return begin([_with_contexts(lambda same: same, copy) for copy in copies], settings)

        self._first, self._later = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        self._stream: torch.cuda.Stream = sibling._stream if sibling else torch.cuda.Stream()
        pool = sibling._first.pool() if sibling else None
        stream, reduced = self._stream, torch.is_autocast_enabled("cuda")
        # Other threads go on reading batches during the capture.
        options: dict[str, Any] = {"stream": stream, "capture_error_mode": "thread_local"}
        # What autocast has cached would be gone, or stale, at the next replay.
        with torch.autocast("cuda", torch.get_autocast_dtype("cuda"), reduced, cache_enabled=False):
            _warm_up(begin_afresh, stream)
            with repeated_calls():
                with torch.cuda.graph(self._first, pool, **options):
                    search = begin_afresh()
                    search.step()
                    search.state.unshare()
                self._alive, self._result, self._steps = search.alive, search.result(), search.steps
                with torch.cuda.graph(self._later, self._first.pool(), **options):
                    _step_in_place(search)

    def run(self, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        for copy, tensor in zip(self._inputs, inputs, strict=True):
            copy.copy_(tensor)
        self._first.replay()
        finish(self._later.replay, lambda: self._alive, self._steps)
        return self._result[0].clone(), self._result[1].clone()

    def _copy(self, tensor: Tensor) -> Tensor:
        self._inputs.append(tensor.clone())
        return self._inputs[-1]


def _warm_up(begin_afresh: Callable[[], Search], stream: torch.cuda.Stream) -> None:
    """Libraries set themselves up at their first call, which must not be captured."""
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream), repeated_calls():
        search = begin_afresh()
        search.step()
        _step_in_place(search)
    torch.cuda.current_stream().wait_stream(stream)


def _step_in_place(search: Search) -> None:
    """Take a step, and copy each new tensor over the one that it replaces."""
    before = search.tensors()
    search.step()
    after = search.tensors()
    layouts = [{k: (t.shape, t.dtype) for k, t in tensors.items()} for tensors in (before, after)]
    if layouts[0] != layouts[1]:
        raise SettingsError(
            "decode.capture: this model's state changes shape from step to step; turn the setting "
            "off, or have its decoder `reserve` the room"
        )
    # A state may hand an old tensor on under another name, and that one is about to be overwritten.
    old = {tensor.untyped_storage() for tensor in before.values()}
    changed = {
        key: new.clone() if new.untyped_storage() in old else new
        for key, new in after.items()
        if new is not before[key]
    }
    for key, new in changed.items():
        before[key].copy_(new)


def _identity(model: nn.Module) -> Hashable:
    """A graph reads the weights by their addresses."""
    weights = itertools.chain(model.parameters(), model.buffers())
    return weakref.ref(model), model.training, tuple(weight.data_ptr() for weight in weights)


def _with_contexts(function: Callable[[Tensor], Tensor], ensemble: Ensemble) -> Ensemble:
    members = [(decoder, map_tensors(function, context)) for decoder, context in ensemble.members]
    return dataclasses.replace(ensemble, members=members)
