"""The script that runs the vLLM tests, with stand-ins for the programs that it calls."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

ILLEGAL = "kill -ILL $$"


@pytest.mark.parametrize(
    ("probe", "tests", "passes", "skips"),
    [
        ("true", "true", True, False),
        (ILLEGAL, "false", True, True),
        ("true", ILLEGAL, False, False),
        ("false", "true", False, False),
    ],
)
def test_only_an_illegal_instruction_before_the_tests_skips_them(probe, tests, passes, skips, tmp_path):
    (tmp_path / "tests" / "tools").mkdir(parents=True)
    script = shutil.copy(Path(__file__).parents[1] / "tools" / "test_vllm.sh", tmp_path / "tests" / "tools")
    programs = tmp_path / ".venv-vllm" / "bin"
    programs.mkdir(parents=True)
    python = f'if [ "$2" = pytest ]; then {tests}; else {probe}; fi'
    for name, line in {"python": python, "make": "true", "grep": "true", "uname": "echo Linux x86_64"}.items():
        (programs / name).write_text(f"#!/bin/sh\nulimit -c 0\n{line}\n")
        (programs / name).chmod(0o755)
    variables = os.environ | {"PATH": f"{programs}:{os.environ['PATH']}"}
    done = subprocess.run([script], env=variables, capture_output=True, text=True, check=False)
    assert (done.returncode == 0, "SKIPPED" in done.stdout) == (passes, skips)
