"""What the installed package offers to the engines."""

import sys
from importlib.metadata import entry_points

import pytest


@pytest.mark.parametrize(
    ("engine", "group"), [("vllm", "vllm.general_plugins"), ("sglang", "sglang.srt.plugins")]
)
def test_a_plug_in_touches_its_engine_only_when_its_variable_is_set(monkeypatch, engine, group):
    (entry,) = entry_points(group=group, name="symheap")
    variable = f"SYMHEAP_{engine.upper()}"
    # Any import of these now fails.
    for module in [engine, "torch"]:
        monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.delenv(variable, raising=False)
    entry.load()()
    monkeypatch.setenv(variable, "1")
    with pytest.raises(ImportError, match="torch"):
        entry.load()()
