"""Reads pickles of plain values and numpy arrays, without running their code."""

import codecs
import pickle
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np

from extract.base.errors import ExtractError


def read_plain_pickle(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            return _ArrayUnpickler(file, encoding="latin1").load()
    except _Forbidden as error:
        raise ExtractError(f"{path}: refused, as this pickle asks for {error}") from error
    except Exception as error:  # Damaged pickles raise errors of almost any type.
        raise ExtractError(f"{path}: not a torch file or a pickle, or cut short") from error


class _Forbidden(pickle.UnpicklingError):
    pass


def _numeric_dtype(code: str, *_flags: bool) -> np.dtype:
    dtype = np.dtype(code, copy=True)
    if dtype.kind not in "fiub":
        raise _Forbidden(f"arrays of type {dtype}")
    return dtype


def _from_buffer(data: bytes, dtype: np.dtype, shape: tuple[int, ...], order: Any) -> np.ndarray:
    return np.frombuffer(data, dtype).reshape(shape, order=order)


# Stand-ins for what numpy's pickles call; they can make nothing but arrays of numbers.
_ALLOWED = {
    "numpy.ndarray": None,  # Only ever an argument of `_reconstruct`.
    "numpy.dtype": _numeric_dtype,
    "numpy.core.multiarray._reconstruct": lambda *_: np.empty(0),
    "numpy.core.multiarray.scalar": lambda dtype, data: np.frombuffer(data, dtype)[0],
    "numpy.core.numeric._frombuffer": _from_buffer,
    "collections.OrderedDict": OrderedDict,
    "_codecs.encode": lambda text, _encoding: codecs.encode(text, "latin1"),
}


class _ArrayUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        wanted = f"{module}.{name}".replace("numpy._core.", "numpy.core.")
        if wanted not in _ALLOWED:
            raise _Forbidden(wanted)
        return _ALLOWED[wanted]
