"""Speed-ups. Each is a subclass of a plain layer, with the same weights and the same results."""

from typing import TypeVar

from torch import nn

from captioner.models.fast import attention, dropout, linear, recurrent, transformer

_Module = TypeVar("_Module", bound=nn.Module)

# Each class whose name starts with Fast, by the plain layer that it stands for: its first base.
FASTER: dict[type, type[nn.Module]] = {
    fast.__bases__[0]: fast
    for module in (attention, dropout, linear, recurrent, transformer)
    for name, fast in vars(module).items()
    if name.startswith("Fast")
}


def speed_up(model: _Module) -> _Module:
    """In place. A subclass of a plain layer stays as it was written; its parts are sped up."""
    for layer in model.modules():
        if type(layer) in FASTER:
            layer.__class__ = FASTER[type(layer)]
    return model
