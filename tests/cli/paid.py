"""What the run files of the tests name as code. Each process notes its calls in the file that ODPO_KIT_CALLS names."""

import json
import os

from tests import tiny


def note(*facts):
    with open(os.environ["ODPO_KIT_CALLS"], "a") as calls:
        calls.write(json.dumps(facts) + "\n")


def reward(prompts, completions, trainer_state):
    note("asked", trainer_state.global_step, prompts, completions)
    return tiny.letters(completions)


note("started")
