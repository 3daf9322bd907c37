"""Code that was written for the release still finds every name, and its calls mean the same."""

import json
from pathlib import Path

import pytest

from tests.release import surface

RELEASED = json.loads(Path(__file__).with_name("surface.json").read_text(encoding="utf-8"))
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
VARIADIC = ("VAR_POSITIONAL", "VAR_KEYWORD")


def broken_calls(released, present):
    """How a call that fitted the `released` parameters could fail, or change its meaning, with the `present` ones."""
    faults = []
    was = {name: (kind, default) for name, kind, default in released}
    now = {name: (kind, default) for name, kind, default in present}
    for name, (kind, default) in was.items():
        if name not in now:
            faults.append(f"{name} is gone")
            continue
        new_kind, new_default = now[name]
        if new_kind != kind and (kind in VARIADIC or new_kind != "POSITIONAL_OR_KEYWORD"):
            faults.append(f"{name} is now {new_kind}")
        if default is not None and new_default != default:
            faults.append(f"the default of {name} is now {new_default}")
    for name, (kind, default) in now.items():
        if name not in was and default is None and kind not in VARIADIC:
            faults.append(f"{name} is new and required")
    order = [name for name, kind, _ in released if kind in POSITIONAL]
    new_order = [name for name, kind, _ in present if kind in POSITIONAL]
    if new_order[: len(order)] != order:
        faults.append(f"the order is now {new_order}")
    return faults


@pytest.fixture(scope="module")
def present():
    return surface.describe()


@pytest.mark.parametrize("name", RELEASED)
def test_a_released_name_is_still_there_and_compatible(name, present):
    assert name in present
    was = RELEASED[name]
    now = present[name]
    assert now["is"] == was["is"]
    if "takes" in was:
        assert broken_calls(was["takes"], now["takes"]) == []
    if was["is"] == "attribute":
        assert was["read_only"] or not now["read_only"]
    if was["is"] == "class":
        assert set(was["bases"]) <= set(now["bases"])
        assert set(was.get("fields", ())) <= set(now.get("fields", ()))
        assert set(now["abstract"]) <= set(was["abstract"]), "a user's subclass lacks the new abstract method"


@pytest.mark.parametrize(
    "changed, compatible",
    [
        (lambda a, b=1, c=0, *, key=2, more=3, **rest: None, True),
        (lambda a=0, b=1, key=2, **rest: None, True),
        (lambda a, c=0, b=1, *, key=2, **rest: None, False),
        (lambda a, b=2, *, key=2, **rest: None, False),
        (lambda a, b, *, key=2, **rest: None, False),
        (lambda a, *, b=1, key=2, **rest: None, False),
        (lambda a, /, b=1, *, key=2, **rest: None, False),
        (lambda a, b=1, *, key=2, more, **rest: None, False),
        (lambda a, b=1, *, key=2: None, False),
        (lambda first, b=1, *, key=2, **rest: None, False),
    ],
)
def test_only_changes_that_keep_every_call_working_count_as_compatible(changed, compatible):
    released = surface.parameters(lambda a, b=1, *, key=2, **rest: None)
    assert (broken_calls(released, surface.parameters(changed)) == []) == compatible
