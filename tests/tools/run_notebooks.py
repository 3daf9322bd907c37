"""Run notebooks, each in a process of its own. With no paths, all of nbs/. `--save` stores the outputs.

`nbdev-test` runs many in one process and keeps the variables of each, so their models add up to over 20 GB.

A reader may run a cell twice, so each cell of a notebook in a folder called `tutorials` runs twice in a row, unless
the outputs are being stored.
"""

import argparse
import multiprocessing
import os
import re
import resource
import signal
import sys
import tempfile
import time
from pathlib import Path

import nbformat
from nbdev.config import get_config
from nbdev.doclinks import nbglob
from nbdev.test import test_nb
from transformers import set_seed

# Imported once, by the process that each notebook's is forked from.
SLOW_IMPORTS = ["nbdev.test", "nbformat", "torch", "transformers.modeling_utils", "peft", "datasets", "ipywidgets"]
# What other libraries print about their own start-up. It depends on the machine, and teaches nothing.
CHATTER = re.compile(r"Loading weights:|Writing model shards:|\[transformers\]|real_accelerator|gemm_4bit_forward")
WIDGET = "application/vnd.jupyter.widget-view+json"


def tidy(path):
    "Keep the last state of each progress bar. Drop chatter, and widgets, which need a kernel."
    notebook = nbformat.read(path, 4)
    for cell in notebook.cells:
        for output in list(cell.get("outputs", [])):
            if "text" in output:
                lines = [line.rpartition("\r")[2] for line in output.text.split("\n")]
                output.text = "\n".join(line for line in lines if not CHATTER.search(line))
            if WIDGET in output.get("data", ()) or ("text" in output and not output.text.strip()):
                cell.outputs.remove(output)
    nbformat.write(notebook, path)


def doubled(path, folder):
    "Write into `folder` a copy of the notebook in which each code cell comes twice."
    notebook = nbformat.read(path, 4)
    cells = []
    for cell in notebook.cells:
        cells.append(cell)
        if cell.cell_type == "code":
            cells.append(nbformat.v4.new_code_cell(cell.source))
    notebook.cells = cells
    copy = Path(folder, path.name)
    nbformat.write(notebook, copy)
    return copy


def run_here(path, save):
    set_seed(0)
    config = get_config(path.parent)
    twice = path.parent.name == "tutorials" and not save
    with tempfile.TemporaryDirectory() as folder:
        passed, seconds = test_nb(
            doubled(path, folder) if twice else path,
            skip_flags=config.tst_flags.split(),
            basepath=config.config_path,
            cell_timeout=config.cell_timeout,
            save=save,
        )
    if passed and save:
        tidy(path)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6)
    print(f"{os.path.relpath(path)}: {'ran' if passed else 'failed'} in {seconds:.0f} s, with {peak:.1f} GB")
    sys.exit(0 if passed else 1)


def failure(path, context, save):
    "Why the notebook did not run to its end, or None."
    process = context.Process(target=run_here, args=(path, save))
    process.start()
    process.join()
    if process.exitcode == -signal.SIGKILL:
        return "its process was killed, as happens when the machine runs out of memory"
    if process.exitcode < 0:
        return f"its process ended with {signal.Signals(-process.exitcode).name}"
    return "see its error above" if process.exitcode else None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="*", default=[None])
    parser.add_argument("--save", action="store_true")
    options = parser.parse_args()
    paths = sorted(path.resolve() for name in options.paths for path in nbglob(name, as_path=True))
    if not paths:
        sys.exit("No notebook was found.")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(SLOW_IMPORTS)
    start = time.monotonic()
    failures = [
        f"FAILED {os.path.relpath(path)}: {why}." for path in paths if (why := failure(path, context, options.save))
    ]
    if failures:
        sys.exit("\n".join(failures))
    print(f"{len(paths)} notebooks ran in {time.monotonic() - start:.0f} s.")


if __name__ == "__main__":
    main()
