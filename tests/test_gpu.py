"""The CUDA path, on one worker for each GPU (two at most). Skipped without a GPU."""

import pytest
import torch

import itw
from tests.checkpoints import relay
from tests.support import problems as p
from tests.support.pool import ENGINES, STRATEGIES, Job, Pool, need_engine

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]


@pytest.fixture(scope="module")
def gpus():
    pool = Pool(min(torch.cuda.device_count(), 2))
    yield pool
    pool.close()


@pytest.fixture
def job(request, gpus, tmp_path):
    need_engine(request.param)
    return Job(request.param, gpus, tmp_path)


def on_cpu(weights):
    return {name: tensor.cpu() for name, tensor in weights.items()}


@pytest.mark.parametrize("job", [label for label in STRATEGIES if label != "none"], indirect=True)
def test_each_strategy_matches_plain_pytorch_on_nccl(job):
    def work(strategy):
        config = {"optimizer": "adamw", "optim_lr": 0.01, "grad_clip_norm": 0.5, "batch_size": 2}
        trainer = p.trainer(strategy, epochs=2, config=config)
        weights, _ = p.fit(trainer, p.data(), p.data())
        assert trainer.device.type == "cuda"
        assert not torch.distributed.is_initialized() or torch.distributed.get_backend() == "nccl"
        return on_cpu(weights)

    model = p.network()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0)
    expected, _ = p.plain_loop(model, 2 * p.batches(p.data(), 6), optimizer, clip=0.5)
    for weights in job.run(work):
        p.assert_same(weights, expected)


@pytest.mark.parametrize("job", ENGINES, indirect=True)
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_sixteen_bit_training_keeps_fp32_master_weights(job, precision):
    def work(strategy):
        config = {"precision": precision, "optim_lr": 2**16, "optim_momentum": 0}
        config |= {"global_batch_size": 4, "loss": lambda output, _: output.float().mean() * 2**-29}
        ones = torch.utils.data.TensorDataset(torch.ones(20, 1), torch.ones(20))
        return p.fit(p.trainer(strategy, p.one_weight(1.0), config=config), ones)[0][
            "weight"
        ].item()

    assert set(job.run(work)) == {1 - 5 * 2**-13}


@pytest.mark.parametrize("job", ["ddp", "fsdp", "zero3"], indirect=True)
def test_a_checkpoint_moves_between_gpu_and_cpu(job, jobs):
    def leg(steps, location):
        def work(strategy):
            config = relay.SETTINGS | {"max_steps": steps}
            saving = {"checkpoints_location": location, "resume": "auto"}
            return on_cpu(p.fit(p.trainer(strategy, epochs=2, config=config, **saving))[0])

        return work

    job.run(leg(3, "saved"))
    jobs("ddp", 3).run(leg(6, "saved"))
    p.assert_same(job.run(leg(None, "saved"))[0], jobs("none", 1).run(leg(None, "unbroken"))[0])


@pytest.mark.parametrize("job", ["ddp"], indirect=True)
def test_a_default_step_does_not_wait_for_the_gpu(job):
    class Strict(itw.TorchTrainer):
        def compute_loss(self, batch):
            # From one forward pass to a later one; the first updates set buckets and state up.
            torch.cuda.set_sync_debug_mode("error" if 3 <= self.train_glob_step < 8 else "default")
            return super().compute_loss(batch)

    def work(strategy):
        trainer = p.trainer(strategy, kind=Strict, config={"optimizer": "adam"})
        try:
            return p.fit(trainer, p.data(60))[1].step.tolist()
        finally:
            torch.cuda.set_sync_debug_mode("default")

    assert job.run(work)[0] == [10]
