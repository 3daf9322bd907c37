import os
import socket
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

from odpo_kit import Session, attach
from odpo_kit.errors import ConfigError, StateError
from tests import tiny
from tests.processes import work
from tests.session.test_control import until

pytestmark = pytest.mark.slow
SHARDINGS = os.environ.get("ODPO_KIT_SHARDINGS", "none fsdp zero1 zero2 zero3").split()
CASES = [(sharding, adapter) for sharding in SHARDINGS for adapter in work.ADAPTERS]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def environment(**more):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"  # DeepSpeed looks for ninja
    quiet = dict(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", DS_ACCELERATOR="cpu", CUDA_VISIBLE_DEVICES="")
    return os.environ | quiet | {"PATH": path} | more


def accelerate_with_fsdp():
    """What follows `python` to launch two processes on loopback."""
    sharding = ["--num_processes", "2", "--use_fsdp", "--fsdp_version", "2"]
    address = ["--main_process_ip", "127.0.0.1", "--main_process_port", free_port()]
    return ["-m", "accelerate.commands.launch", *sharding, *address]


def launch(*command):
    done = subprocess.run([sys.executable, *command], env=environment(), capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-12000:]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    tiny.folder(folder / "base")
    return folder


@pytest.fixture(scope="module")
def alone(folder):
    trained = {adapter: work.train(folder, "auto", adapter) for adapter in work.ADAPTERS}
    return {
        adapter: {"trained": trained[adapter], "resumed": work.resume(folder, f"auto-{adapter}", "auto")}
        for adapter in trained
    }


@pytest.fixture(scope="module")
def together(folder, alone):
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        "2",
        "--master-addr",
        "127.0.0.1",
        "--master-port",
        free_port(),
    ]
    launch(*torchrun, "-m", "tests.processes.work", "compare", folder, *SHARDINGS)
    return {case: torch.load(folder / "{}-{}.pt".format(*case)) for case in CASES}


def assert_close(found, expected, tolerance=1e-4):
    assert (found - expected).norm() <= tolerance * expected.norm()


def assert_same(found, expected):
    assert found["completions"] == expected["completions"]
    histories = [
        pd.DataFrame(run["history"]).drop(columns="rewards/accuracies") for run in (found, expected)
    ]  # the sign of ±0
    pd.testing.assert_frame_equal(*histories, rtol=1e-3, atol=1e-4)
    assert_close(found["moments"], expected["moments"], 1e-3)


@pytest.mark.parametrize(("sharding", "adapter"), CASES)
def test_two_processes_go_back_to_a_step_bit_for_bit(sharding, adapter, together):
    back = together[sharding, adapter]["back"]
    first, *replayed = back["states"]
    torch.testing.assert_close(replayed, [first, first], atol=0, rtol=0)
    assert "replay" not in back["events"]  # the name of a replay's warnings


@pytest.mark.parametrize("sharding", SHARDINGS)
def test_two_processes_answer_why_as_one_does_or_name_the_way(sharding, together, folder):
    found = together[sharding, "full"]["why"]
    for name, expected in work.ask_why(folder, "auto").items():
        if sharding != "none" and name in ("follow", "blame", "replay"):
            assert "sharded weights" in found[name] and "Session.load()" in found[name]
        else:
            # Adam's first step divides by gradients that nearly cancel, so rounding moves its shares by some 0.3%.
            assert expected and found[name] == pytest.approx(expected, abs=1e-4, rel=0.02 if name == "blame" else 0)


def test_two_processes_with_small_passes_give_each_loss_the_gradient_of_one_pass(together):
    expected = work.baseline_steps("auto", micro_batch_size=None)
    found = [each for sharding in SHARDINGS for each in together[sharding, "full"]["baselines"].items()]
    assert found
    for case, (found_loss, found_gradient) in found:
        loss, gradient = expected[case]
        assert found_loss == pytest.approx(loss, rel=1e-4, abs=1e-5), case
        assert_close(found_gradient, gradient)


@pytest.mark.parametrize("sharding", SHARDINGS)
def test_two_processes_look_ahead_as_one_does(sharding, together):
    found = together[sharding, "full"]["ahead"]
    expected = work.look_ahead("auto")
    assert found["failures"] == [1] and found["loss"] == pytest.approx(expected["loss"], abs=1e-4)
    assert torch.equal(*found["moments"])
    assert_close(found["moments"][0], expected["moments"][0], 1e-3)


@pytest.mark.parametrize("rank", [0, 1])
def test_each_process_gathers_weights_whose_rows_do_not_divide(rank, together, folder):
    torch.testing.assert_close(torch.load(folder / f"uneven-{rank}.pt"), work.uneven_weights(), atol=0, rtol=0)


@pytest.mark.parametrize(("sharding", "adapter"), CASES)
def test_two_processes_give_the_one_process_run(sharding, adapter, alone, together, folder):
    found, expected = together[sharding, adapter]["trained"], alone[adapter]["trained"]
    assert together[sharding, adapter]["processes"] == 2 and found["history"]["pairs/used"] == [3, 1, 1]
    assert_close(found["gradient"], expected["gradient"])
    assert found["history"]["grad_norm"] == pytest.approx(expected["history"]["grad_norm"], rel=1e-4)
    assert_same(found, expected)
    logged = attach(folder / f"{sharding}-{adapter}").completions
    assert list(logged.prompt[::2]) == list(work.Stream())  # once each, written by one process
    for part in ("export", "bema"):
        ours, theirs = (
            load_file(next((folder / f"{name}-{adapter}" / part).glob("*.safetensors"))) for name in (sharding, "auto")
        )
        torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=0)


@pytest.mark.parametrize(("sharding", "adapter"), CASES)
def test_a_checkpoint_of_one_process_resumes_on_two_and_the_reverse(sharding, adapter, alone, together, folder):
    on_two = together[sharding, adapter]["resumed"]
    assert on_two["learner"] == {"none": "Learner", "fsdp": "_Fsdp"}.get(sharding, "_Zero")
    assert len(on_two["refused"]) == (0 if sharding == "none" else 2)
    assert_same(on_two, alone[adapter]["resumed"])
    assert_same(work.resume(folder, f"{sharding}-{adapter}", sharding), alone[adapter]["resumed"])


def test_what_only_the_main_process_logs_or_keeps_does_not_part_the_two(together, folder):
    assert Session.load(
        folder / "differing", dataset=tiny.PROMPTS, judge=tiny.letters, callbacks=()
    ).history.mine.item()


def test_attaching_steers_two_processes_and_killing_one_ends_the_other(tmp_path):
    shared = dict(WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=free_port())
    command = [sys.executable, "-m", "tests.processes.work", "run_on", tmp_path]
    first, second = (
        subprocess.Popen(command, env=environment(RANK=rank, LOCAL_RANK=rank, **shared), stderr=subprocess.DEVNULL)
        for rank in "01"
    )
    try:
        until(lambda: list(tmp_path.glob("checkpoint-*")))
        run = attach(tmp_path)
        run.pause()
        paused_at = run.global_step
        run.set(beta=0.02)
        with pytest.raises(ConfigError, match="beta"):
            run.set(beta=-1)
        assert len(run.compare(["It is"]).tokens()) > 2 and run.save().name == f"checkpoint-{paused_at}"
        assert (run.status, run.global_step, run.config.beta) == ("paused", paused_at, 0.02)
        run.resume()
        until(lambda: run.global_step > paused_at + 2)
        assert list(run.history.beta[paused_at - 1 : paused_at + 1]) == [0.1, 0.02]
        assert "beta: 0.1 → 0.02" in list(run.events.message)
        first.kill()
        first.wait()
        assert second.wait(timeout=120) > 0
    finally:
        for process in (first, second):
            process.kill()
    assert run.status == "dead"
    with pytest.raises(StateError, match="dead"):
        run.pause()
    session = Session.load(tmp_path, dataset=tiny.PROMPTS, judge=tiny.letters)
    assert session.global_step > paused_at and session.step().metrics["beta"] == 0.02


def test_accelerate_launch_chooses_the_sharding(tmp_path):
    launch(*accelerate_with_fsdp(), "-m", "tests.processes.work", "one_step", tmp_path)
    assert (tmp_path / "seen.txt").read_text() == "2 _Fsdp"


def test_notebook_launcher_runs_the_same_function(tmp_path):
    call = f"notebook_launcher(work.one_step, [{str(tmp_path)!r}], num_processes=2, use_port={free_port()!r})"
    launch("-c", f"from accelerate import notebook_launcher; from tests.processes import work; {call}")
    assert (tmp_path / "seen.txt").read_text() == "2 Learner"
