"""Whether code is being run by the collector of cycles, whose timing differs from rank to rank."""

import gc
import threading

_collecting_thread: int | None = None


def _note(phase: str, _: object) -> None:
    global _collecting_thread
    _collecting_thread = threading.get_ident() if phase == "start" else None


def watch_collector() -> None:
    """Makes `is_collecting` work from here on."""
    if _note not in gc.callbacks:
        gc.callbacks.append(_note)


def is_collecting() -> bool:
    return _collecting_thread == threading.get_ident()
