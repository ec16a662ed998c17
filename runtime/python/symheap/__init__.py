"""GPU collectives on NVSHMEM's symmetric heap that never hang in silence."""

from ._bootstrap import Store
from ._communicator import Communicator, Support
from ._epilogue import Epilogue, Experts, Format
from ._errors import (
    AbortedError,
    ClosedError,
    Error,
    HangError,
    InvalidArgumentError,
    MismatchError,
    SetupError,
    UnsupportedError,
    Verdict,
)
from ._init import init
from ._native import VERSION
from ._session import Pending, Session, SessionBuffer

__version__ = VERSION
__all__ = [
    "AbortedError",
    "ClosedError",
    "Communicator",
    "Epilogue",
    "Error",
    "Experts",
    "Format",
    "HangError",
    "InvalidArgumentError",
    "MismatchError",
    "Pending",
    "Session",
    "SessionBuffer",
    "SetupError",
    "Store",
    "Support",
    "UnsupportedError",
    "Verdict",
    "init",
]
