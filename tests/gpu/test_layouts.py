"""Layouts over NCCL: split layers, split samples, and shards that are copied."""

import pytest

from tests.gpu.models import on_cpu
from tests.layouts import models as m
from tests.support import problems as p

pytestmark = [pytest.mark.gpu, pytest.mark.essential]
ON_TWO = {
    "hybrid": m.fsdp(shard_size=1),
    "tensor": m.fsdp(tensor_parallel=2),
    "tensor-offloaded": m.fsdp(tensor_parallel=2, offload_parameters=True),
    "sample": {"name": "ddp", "workers_per_sample": 2},
    "sample-sharded": m.fsdp(workers_per_sample=2),
}


@pytest.mark.parametrize("layout", ON_TWO)
def test_a_layout_matches_the_cpu_across_a_resume(gpus, tmp_path, layout):
    def work():
        for steps in (2, None):
            config = {"activation_checkpointing": True, "max_steps": steps}
            saving = {"checkpoints_location": "saved", "resume": "auto"}
            weights, _ = p.fit(m.trainer(ON_TWO[layout], None, 1, config, **saving), m.rings())
        return on_cpu(weights)

    for weights in gpus[2].run(work, tmp_path):
        p.assert_same(weights, m.plain()[0])
