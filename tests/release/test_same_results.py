"""The release and the present code, each in a process of its own, on the runs of runs.py."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch

from tests import tiny
from tests.release import runs

pytestmark = pytest.mark.slow

RELEASE = "561c79ccf03d42d691f756e502907e990d89d1ef"
ROOT = Path(__file__).parents[2]
TOLERANCE = 1e-5
FLOAT32 = [name for name, arguments in runs.scenarios().items() if "precision" not in arguments]


def results_of(package_root, folder, *earlier):
    """Run the script with the odpo_kit in `package_root`."""
    environment = os.environ | {"PYTHONPATH": f"{package_root}{os.pathsep}{ROOT}", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, runs.__file__, folder, *earlier]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    results = pickle.loads((folder / "results.pickle").read_bytes())
    assert {Path(file).is_relative_to(package_root / "odpo_kit") for file in results["files"]} == {True}
    return results


@pytest.fixture(scope="module")
def release_folder(tmp_path_factory):
    if subprocess.run(["git", "cat-file", "-e", f"{RELEASE}^{{commit}}"], cwd=ROOT, capture_output=True).returncode:
        pytest.skip(f"git lacks the release, commit {RELEASE[:7]}; a shallow clone needs `git fetch --unshallow`")
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.check_output(["git", "archive", RELEASE, "odpo_kit"], cwd=ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
    return folder


@pytest.fixture(scope="module")
def release(release_folder):
    return results_of(release_folder, release_folder)["straight"]


@pytest.fixture(scope="module")
def present(release, release_folder, tmp_path_factory):
    return results_of(ROOT, tmp_path_factory.mktemp("present"), release_folder)


def assert_same_run(actual, expected):
    """Texts and token ids are equal, and other numbers within the tolerance. New columns are allowed."""
    assert expected["moved"] > 10 * TOLERANCE, "a run that hardly trains proves nothing"
    for name, frame in expected["frames"].items():
        assert list(frame.columns.difference(actual["frames"][name].columns)) == [], f"columns of {name} are gone"
        wanted = tiny.figures(frame)
        found = actual["frames"][name][wanted.columns].copy()
        if name == "history" and "rewards/margins" in wanted:
            # Until the policy moves, a margin is zero or rounding, and the accuracy counts the signs of that.
            is_rounding = wanted["rewards/margins"].abs().between(0, TOLERANCE / 10, inclusive="right")
            found.loc[is_rounding & (wanted["step"] == 1), "rewards/accuracies"] = wanted["rewards/accuracies"]
        pd.testing.assert_frame_equal(found, wanted, check_dtype=False, rtol=0, atol=TOLERANCE, obj=name)
    figures = {name: actual["figures"].get(name) for name in expected["figures"]}
    assert figures == pytest.approx(expected["figures"], abs=TOLERANCE, nan_ok=True)
    for model in ("weights", "reference"):
        torch.testing.assert_close(actual[model], expected[model], rtol=0, atol=TOLERANCE)


@pytest.mark.parametrize("name", FLOAT32)
def test_the_same_seed_gives_the_samples_history_and_weights_of_the_release(name, release, present):
    assert_same_run(present["straight"][name], release[name])


@pytest.mark.parametrize("name", FLOAT32)
def test_a_checkpoint_of_the_release_goes_on_to_the_result_of_the_release(name, release, present):
    assert_same_run(present["resumed"][name], release[name])


@pytest.mark.parametrize("way", ["straight", "resumed"])
def test_bfloat16_differs_from_the_release_by_rounding_alone(way, release, present):
    ours = present[way]["bfloat16_offline"]["frames"]["history"]
    theirs = release["bfloat16_offline"]["frames"]["history"]
    for column, tolerance in {"logps/chosen": 0.005, "loss": 0.01, "grad_norm": 0.03}.items():
        assert list(ours[column]) == pytest.approx(list(theirs[column]), rel=tolerance), column

    ours = present[way]["bfloat16"]["frames"]["samples"]
    theirs = release["bfloat16"]["frames"]["samples"]
    assert (ours.completion == theirs.completion).mean() >= 0.5  # rounding flips a token now and then


def test_a_bfloat16_checkpoint_of_the_release_keeps_its_history(release, present):
    stored = tiny.figures(release["bfloat16"]["frames"]["history"])[:3]
    loaded = present["resumed"]["bfloat16"]["frames"]["history"][stored.columns][:3]
    pd.testing.assert_frame_equal(loaded, stored, check_dtype=False, check_exact=True)
