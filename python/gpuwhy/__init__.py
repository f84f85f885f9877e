"""The IPython extension of gpuwhy: `%load_ext gpuwhy`, and then `%%gpuwhy` atop a cell."""

from typing import Any

from ._magic import Magic

_loaded: list[Magic] = []


def load_ipython_extension(shell: Any) -> None:
    """Called by `%load_ext`."""
    _loaded.append(Magic(shell))


def unload_ipython_extension(shell: Any) -> None:
    """Called by `%unload_ext` and `%reload_ext`."""
    while _loaded:
        _loaded.pop().remove()
