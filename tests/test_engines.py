"""What is particular to one engine: presets, its own config file, and its options."""

import json
import os
import sys
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import itw
from itw.config.files import read_mapping
from itw.strategies.shards import shard_of
from tests.support import problems as p
from tests.support.needs import need_module
from tests.support.pool import on, zero
from tests.support.processes import ROOT, run

PRESETS = sorted((ROOT / "strategies").iterdir())
UPDATES = p.batches(p.data(), 6)


@pytest.mark.parametrize("preset", PRESETS, ids=lambda path: path.stem)
def test_each_preset_loads_and_trains(jobs, preset):
    wanted = read_mapping(preset)
    if wanted["name"] in ("horovod", "deepspeed", "accelerate"):
        need_module(wanted["name"])

    def work(_):
        assert itw.get_strategy(str(preset)).describe() == wanted
        model = p.network()
        model._tp_plan = {"2": "rowwise"}  # Where a model from transformers has its own.
        try:
            return p.fit(p.trainer(preset, model))[0]
        except itw.UnsupportedError as error:
            return str(error)

    result, (expected, _) = jobs("ddp", 2).run(work)[1], p.plain_loop(p.network(), UPDATES)
    if wanted.get("use_adasum"):
        assert "start the job with mpirun" in result
    elif wanted.get("fp16_allreduce"):
        # Five updates of lr 0.1 and momentum, each gradient rounded to 11 bits.
        difference = max((result[key] - expected[key]).abs().max() for key in expected)
        assert 1e-6 < difference < 1e-3
    else:
        p.assert_same(result, expected)


@on(["horovod"], (3,))
def test_horovod_does_the_averaging_in_buckets_with_predivide(job):
    def work(_):
        import horovod.torch as hvd

        strategy = {"name": "horovod", "bucket_cap_mb": 1e-4}
        with mock.patch.object(hvd, "allreduce_async_", wraps=hvd.allreduce_async_) as reduce:
            weights, _ = p.fit(p.trainer(strategy, config={"gradient_predivide_factor": 4}))
        with pytest.raises(itw.UnsupportedError, match="2, 4, 8... workers, not 3"):
            p.fit(p.trainer("horovod", config={"use_adasum": True}))
        return weights, [call.kwargs["prescale_factor"] for call in reduce.call_args_list]

    for weights, factors in job.run(work):
        p.assert_same(weights, p.plain_loop(p.network(), UPDATES)[0])
        assert factors == 5 * 2 * [0.25]


@on(["ddp", "fsdp", "zero1", "zero2", "zero3"])
def test_sharding_strategies_really_hold_a_share(job):
    class Measure(itw.Callback):
        def on_step_end(self, trainer):
            trainer.strategy.runtime.replicas[0].settle()
            states = trainer.optimizer.state
            self.state = sum(
                shard_of(s["exp_avg"], like=q).tensor.numel() for q, s in states.items()
            )
            self.weights = sum(shard_of(q).tensor.numel() for q in trainer.model.parameters())

    def work(strategy):
        measure, model = Measure(), nn.Sequential(nn.Linear(5, 20), nn.Linear(20, 4))
        p.fit(p.trainer(strategy, model, config={"optimizer": "adam"}, callbacks=[measure]))
        return measure.state / 204, measure.weights / 204

    state = 1 if job.label == "ddp" else 0.5
    weights = 0.5 if job.label in ("fsdp", "zero3") else 1
    assert job.run(work) == 2 * [(state, weights)]


@on(["fsdp"])
def test_fsdp_gathers_one_block_at_a_time(job):
    def work(strategy):
        from torch.distributed.tensor import DTensor

        model, whole = nn.Sequential(*(nn.Linear(600, 600) for _ in range(3))), []
        look = lambda *_: whole.append([not isinstance(layer.weight, DTensor) for layer in model])  # noqa: E731
        model[1].register_forward_pre_hook(look)
        rows = torch.ones(6, 600)
        p.fit(p.trainer(strategy, model, config={"loss": "mse"}), TensorDataset(rows, rows))
        with itw.get_strategy(strategy) as by_hand:
            early = p.sgd(model)
            by_hand.distributed(model, None)
            with pytest.raises(itw.StrategyError, match="built before FSDP"):
                early.step()
        return whole

    assert job.run(work) == 2 * [[[False, True, False]]]


@on(["zero2"])
def test_a_deepspeed_json_is_merged_in(job):
    users = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 3,
        "train_batch_size": "auto",
        "gradient_clipping": 0.5,
        "fp16": {"enabled": "auto"},
        "zero_optimization": {
            "stage": 1,
            "reduce_bucket_size": 16,
            "offload_param": {"device": "none"},
        },
    }
    (job.folder / "ds.json").write_text(json.dumps(users))

    class Look(itw.Callback):
        def on_run_start(self, trainer):
            engine = trainer.strategy.runtime.replicas[0].engine
            self.seen = engine.zero_optimization_stage(), engine.zero_reduce_bucket_size()

    def work(_):
        look = Look()
        trainer = p.trainer({"name": "deepspeed", "config": "ds.json"}, callbacks=[look])
        return p.fit(trainer)[0], look.seen, trainer.config.batch_size

    for weights, seen, batch_size in job.run(work):
        p.assert_same(weights, p.plain_loop(p.network(), UPDATES, clip=0.5)[0])
        assert (seen, batch_size) == ((1, 16), 1)


@on(["zero2"], (1,))
@pytest.mark.parametrize(
    ("strategy", "config", "message"),
    [
        (
            zero(2, config={"zero_optimization": {"stage": 3}}),
            {},
            "zero_stage=3, but .* zero_stage=2",
        ),
        (zero(2, config={"optimizer": {"type": "Adam"}}), {}, "optimizer 'adamw', but"),
        (zero(2, config={"train_batch_size": 8}), {}, "global_batch_size 8, but .* has 6"),
        (
            zero(2, config={"gradient_clipping": 1}),
            {"grad_clip_norm": 2},
            "grad_clip_norm 1.0, but",
        ),
        (
            zero(2, config={"bf16": {"enabled": True}}),
            {"precision": "fp32"},
            "precision 'bf16', but",
        ),
        (
            zero(2, config={"gradient_accumulation_steps": 2}),
            {"batch_size": 2},
            "updates of 4 samples",
        ),
        (
            zero(3, config={"zero_optimization": {"offload_param": {"device": "nvme"}}}),
            {},
            "to nvme",
        ),
        (zero(2, offload_parameters=True), {}, "needs zero_stage 3"),
        (zero(4), {}, "zero_stage: Input should be less"),
        (zero(3), {"compile": True}, "compile cannot be used here"),
    ],
)
def test_deepspeed_conflicts_are_refused(job, strategy, config, message):
    def work(_):
        with pytest.raises(itw.ConfigurationError, match=message):
            p.fit(p.trainer(strategy, config=config))
        return True

    assert job.run(work) == [True]


@on(["accelerate"])
def test_the_accelerate_config_is_honoured(job):
    file = job.folder / "accelerate.yaml"
    file.write_text(
        "distributed_type: MULTI_CPU\nmixed_precision: no\ngradient_accumulation_steps: 3\n"
    )
    (job.folder / "fsdp.yaml").write_text("distributed_type: FSDP\n")

    def work(_):
        trainer = p.trainer({"name": "accelerate", "config_file": file})
        weights, _ = p.fit(trainer)
        with pytest.raises(itw.UnsupportedError, match="selects fsdp, which a subclass"):
            type("Mine", (itw.AccelerateStrategy,), {})(config_file="fsdp.yaml")
        with mock.patch.dict(os.environ, ACCELERATE_MIXED_PRECISION="bf16"):
            model, types = p.network(), set()
            model.register_forward_hook(lambda _, __, output: types.add(output.dtype))
            p.fit(p.trainer("accelerate", model))
            with pytest.raises(
                itw.ConfigurationError, match="Accelerate config asks for precision"
            ):
                p.fit(p.trainer("accelerate", config={"precision": "fp16"}))
        return weights, trainer.config.batch_size, types

    for weights, batch_size, types in job.run(work):
        p.assert_same(weights, p.plain_loop(p.network(), UPDATES)[0])
        assert (batch_size, types) == (1, {torch.bfloat16})


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("horovod", "itw install horovod"),
        ("deepspeed", "pip install"),
        ("accelerate", "pip install"),
    ],
)
def test_a_missing_engine_gives_the_install_command(monkeypatch, name, command):
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(itw.MissingDependencyError, match=f"needs {name}.*{command}"):
        itw.TorchTrainer({}, 1, strategy=name)


def test_a_new_engine_registers_by_entry_point(here, monkeypatch):
    (here / "mine.py").write_text(
        "import itw\nclass Mine(itw.NonDistributedStrategy):\n    name = 'mine'\n"
    )
    metadata = here / "mine-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[itw.strategies]\nmine = mine:Mine\n")
    monkeypatch.syspath_prepend(here)
    p.assert_same(p.fit(p.trainer("Mine"))[0], p.plain_loop(p.network(), UPDATES)[0])


def test_importing_every_public_name_loads_no_engine_or_tracker(tmp_path):
    code = """
import sys, itw
assert "torch" not in sys.modules
for name in itw.__all__:
    getattr(itw, name)
optional = {"deepspeed", "horovod", "accelerate", "mlflow", "wandb", "tensorboard", "lightning"}
print("loaded:", sorted(optional & set(sys.modules)))
"""
    assert "loaded: []" in run(sys.executable, "-c", code, cwd=tmp_path).output


@on(["zero2"])
def test_deepspeed_has_no_timeout_and_no_timer_of_its_own(job):
    def work(spec):
        model = p.network()
        with itw.get_strategy(spec) as strategy:
            strategy.distributed(model, p.sgd(model))
            engine = strategy.runtime.replicas[0].engine
            gloo = engine.optimizer.dp_process_group._get_backend(strategy.device())
            return gloo.options._timeout.days, engine.tput_timer.config.enabled

    assert job.run(work) == [(20, False)] * 2


@on(["horovod"], (1,))
def test_a_horovod_without_nccl_is_refused_on_a_gpu(job):
    def work(spec):
        strategy = itw.get_strategy(spec)
        with (
            mock.patch.object(strategy, "device", return_value=torch.device("cuda")),
            mock.patch("horovod.torch.nccl_built", return_value=0),
            pytest.raises(itw.MissingDependencyError, match="built without NCCL"),
        ):
            strategy.start_engine()

    job.run(work)


@on(["zero3"], (1,))
def test_zero3_gives_torch_its_linear_function_back(job):
    def work(spec):
        with itw.get_strategy(spec) as strategy:
            for model in (p.network(), p.network()):
                strategy.distributed(model, p.sgd(model))
            during = nn.functional.linear
        return during is torch._C._nn.linear, nn.functional.linear is torch._C._nn.linear

    assert job.run(work) == [(False, True)]
