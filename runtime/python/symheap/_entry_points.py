"""What PyTorch and the engines call when they find the package installed.

PyTorch does so on every import, so each function loads only what it needs.
"""

import importlib
import os


def pytorch() -> None:
    importlib.import_module("symheap.pytorch")


def vllm() -> None:
    if os.environ.get("SYMHEAP_VLLM") == "1":
        from ._engines import vllm

        vllm.plug_in()


def sglang() -> None:
    if os.environ.get("SYMHEAP_SGLANG") == "1":
        from ._engines import sglang

        sglang.plug_in()
