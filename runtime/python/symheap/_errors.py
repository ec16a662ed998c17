"""The exceptions, and how the native module's errors become them."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Verdict:
    """Who is at fault for a hang. Ranks are numbered as in the communicator from `init`."""

    kind: str
    culprits: list[int]
    call: int | None
    evidence: dict[str, Any]
    #: The culprits' numbers in torch.distributed's world, if `init` was given a subgroup of that.
    outer_culprits: list[int] = field(default_factory=list)


class Error(RuntimeError):
    """Any failure of symheap."""


class InvalidArgumentError(Error, ValueError):
    """The caller passed something unusable. Nothing was queued."""

    def __init__(self, argument: str, reason: str) -> None:
        super().__init__(argument, reason)
        self.argument, self.reason = argument, reason

    def __str__(self) -> str:
        return f"invalid {self.argument}: {self.reason}"


class ClosedError(InvalidArgumentError):
    """The communicator has been closed."""


class UnsupportedError(Error):
    """This machine cannot run what was asked for."""


class SetupError(Error):
    """`ranks` failed a collective set-up step, or never came to it."""

    def __init__(self, *args: object, ranks: Iterable[int] = ()) -> None:
        super().__init__(*args)
        self.ranks = list(ranks)


class MismatchError(Error):
    """Ranks passed different values to a set-up step."""


class AbortedError(Error):
    """The communicator was aborted."""


class HangError(Error):
    """A collective could not end. The communicator is unusable, and so are that call's outputs.

    `verdict` is None only if a kernel gave up and the watchdogs could not agree why.
    """

    def __init__(self, message: str, verdict: Verdict | None = None) -> None:
        super().__init__(message)
        self.verdict = verdict


_BY_VARIANT: dict[str, type[Error]] = {
    "Unsupported": UnsupportedError,
    "Mismatch": MismatchError,
    "Aborted": AbortedError,
    "Timeout": HangError,
}


def from_native(message: str, encoded: str) -> Error:
    """`encoded` is the Rust error as JSON: a variant's name, or that with its fields."""
    decoded = json.loads(encoded)
    variant, fields = decoded.popitem() if isinstance(decoded, dict) else (decoded, {})
    match variant:
        case "InvalidArgument":
            return InvalidArgumentError(fields["argument"], fields["reason"])
        case "Closed":
            return ClosedError("communicator", "it has been closed")
        case "Setup":
            return SetupError(message, ranks=[fields["rank"]])
        case "RanksMissing":
            return SetupError(message, ranks=fields["ranks"])
        case "Verdict":
            keys = ("kind", "culprits", "call", "evidence", "outer_culprits")
            return HangError(message, Verdict(*(fields[key] for key in keys)))
    return _BY_VARIANT.get(variant, Error)(message)
