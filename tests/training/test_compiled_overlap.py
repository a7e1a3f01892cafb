"""A compiled model's gradients are reduced while its backward pass still runs."""

import torch
from functorch.compile import make_boxed_func
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.nn.parallel import DistributedDataParallel

import itw
from tests.support import problems as p
from tests.support.pool import on

WIDTH = 520  # A square layer is then just over 1 MiB, the least that the compiler cuts off.


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(WIDTH, WIDTH)

    def forward(self, inputs):
        return self.layer(inputs.tanh())


def network():
    torch.manual_seed(1)
    blocks = [Block(), Block()]
    return nn.Sequential(nn.Linear(5, WIDTH), *blocks, nn.Linear(WIDTH, 3))


def with_small_buckets(spec):
    spec = {"name": spec} if isinstance(spec, str) else spec
    if spec["name"] == "deepspeed":
        zero = {"reduce_bucket_size": WIDTH * WIDTH, "overlap_comm": spec["zero_stage"] == 1}
        return spec | {"config": {"zero_optimization": zero}}
    return spec | ({"blocks": ["1", "2"]} if spec["name"] == "fsdp" else {"bucket_cap_mb": 0.5})


class Pieces:
    """A backend like aot_eager, which notes how many reductions have begun as each piece runs."""

    def __init__(self, strategy):
        torch.compiler.reset()
        self.strategy, self.with_gradients, self.without, self.passes = strategy, 0, 0, {}

    def backend(self):
        def compile_piece(graph, inputs):
            self.with_gradients += torch.is_grad_enabled()
            self.without += not torch.is_grad_enabled()
            return aot_autograd(fw_compiler=self._forward, bw_compiler=self._backward)(
                graph, inputs
            )

        return compile_piece

    def overlapped(self):
        """Whether, in the last pass, a reduction began before the first layer's piece did."""
        begun = self.passes[max(self.passes)]
        return begun[-1] > begun[0]

    def _reductions(self):
        if self.strategy.name == "fsdp":  # Its count of collectives has the gathers too.
            shards = self.strategy.runtime.replicas[0].parameters
            return sum(shard.grad is not None for shard in shards)
        return self.strategy.job._calls()

    def _forward(self, graph, inputs):
        return make_boxed_func(graph.forward)

    def _backward(self, graph, inputs):
        def run(*arguments):
            this_pass = self.passes.setdefault(torch._C._current_graph_task_id(), [])
            this_pass.append(self._reductions())
            return graph.forward(*arguments)

        return make_boxed_func(run)


def expected(samples, size):
    return p.plain_loop(network(), p.batches(p.data(samples), size))[0]


@on(["ddp", "accelerate", "horovod", "fsdp", "zero1", "zero2"])
def test_a_reduction_begins_before_the_first_layer_has_a_gradient(job):
    def work(spec):
        strategy = itw.get_strategy(with_small_buckets(spec))
        pieces = Pieces(strategy)
        config = {"compile": {"backend": pieces.backend()}}
        weights, _ = p.fit(p.trainer(strategy, network(), config=config), p.data(18))
        assert pieces.overlapped(), pieces.passes
        assert strategy.name == "fsdp" or pieces.with_gradients == 3  # One for each bucket.
        return weights

    p.assert_same(job.run(work), [expected(18, 6)] * 2)


@on(["ddp"])
def test_so_it_does_with_recomputation_accumulation_and_a_short_batch(job):
    def work(spec):
        strategy = itw.get_strategy(with_small_buckets(spec))
        pieces = Pieces(strategy)
        config = {"compile": {"backend": pieces.backend()}, "activation_checkpointing": True}
        config |= {"global_batch_size": 12, "batch_size": 3}
        trainer = p.trainer(strategy, network(), config=config)
        weights, _ = p.fit(trainer, p.data(29), p.data(6))
        assert pieces.overlapped(), pieces.passes
        assert pieces.without == 1  # Evaluation has nothing to overlap.
        return weights

    p.assert_same(job.run(work), [expected(29, 12)] * 2)


@on(["ddp"])
def test_a_model_that_the_user_compiled_is_cut_for_as_long_as_an_engine_runs(job):
    def work(spec):
        before = vars(DistributedDataParallel)["_get_active_ddp_module"]
        with itw.get_strategy(with_small_buckets(spec)) as strategy:
            pieces, other = Pieces(strategy), p.network()
            model = torch.compile(network(), backend=pieces.backend())
            optimizer = p.sgd(model)
            strategy.distributed(other, p.sgd(other))
            strategy.distributed(model, optimizer)
            strategy.runtime.release(strategy.runtime.replicas[:1])
            own = slice(strategy.global_rank(), None, 2)
            batches = [[part[own] for part in batch] for batch in p.batches(p.data(18), 6)]
            p.plain_steps(model, batches, optimizer)
            assert pieces.overlapped(), pieces.passes
        assert vars(DistributedDataParallel)["_get_active_ddp_module"] is before
        return model._orig_mod.state_dict()

    p.assert_same(job.run(work), [expected(18, 6)] * 2)


@on(["ddp"])
def test_bitwise_compiles_the_graph_of_one_worker(job):
    def work(spec):
        graphs = []
        torch.compiler.reset()
        config = {"compile": {"backend": lambda graph, _: graphs.append(graph) or graph}}
        config |= {"bitwise": True, "batch_size": 3}
        p.fit(p.trainer(with_small_buckets(spec), network(), config=config), p.data(6))
        return len(graphs)

    assert job.run(work) == [1, 1]
