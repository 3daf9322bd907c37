"""Run by torchrun, with a server's address as its argument."""

import sys

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from odpo_kit.models._copies import unwrapped
from odpo_kit.models._processes import Processes
from odpo_kit.sampling import VLLMServerSampler
from tests import tiny
from tests.vllm_engine.engines import PROMPTS, draw, gap, in_process, shortened
from tests.vllm_engine.policies import policy

processes = Processes.join(torch.device("cpu"))
assert processes.count == 2
mesh = init_device_mesh("cpu", (2,))

url = sys.argv[1]
for sampler, subclass in [(in_process(), shortened()), (VLLMServerSampler(url), shortened(url))]:
    for kind in ("full", "all biases"):
        plain, sharded = policy(kind), policy(kind)
        for module in (*unwrapped(sharded).model.layers, sharded):
            fully_shard(module, mesh=mesh)
        expected = draw(sampler, plain, processes=processes)
        drawn = draw(sampler, sharded, processes=processes)
        assert [ids for ids, _ in drawn] == [ids for ids, _ in expected]
        assert gap(plain, drawn) < 1e-3
        assert draw(sampler, sharded, PROMPTS[:1], processes=processes)[0].ids == drawn[0].ids  # one process idles
    sampler.close()
    assert draw(subclass, sharded, PROMPTS[:1], processes=processes)[0].ids == drawn[0].ids[:2]  # starts the engines
    assert [ids for ids, _ in draw(subclass, sharded, processes=processes)] == [ids[:2] for ids, _ in drawn]
    subclass.close()
    assert processes.each(lambda: processes.rank) == [0, 1]  # the group outlives the engine

    session = tiny.session(policy(), sampler=sampler, learning_rate=1e-2)
    assert session.run(3)["sampler/logp_gap"].max() < 1e-3
    session.close()

print("agreed", flush=True)
torch.distributed.destroy_process_group()
