"""The torch floor, and the private APIs behind the `_compat` modules: these fail when one moves."""

import contextlib
import sys

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import itw
from itw.strategies import _compat
from itw.strategies.fsdp import _compat as fsdp_compat
from tests.support import problems as p
from tests.support.pool import on
from tests.support.processes import run

IMPORT = """
import sys
sys.path.insert(0, ".")
try:
    import itw
    print("imported")
except ImportError as error:
    print(error)
assert "torch" not in sys.modules
"""


@pytest.mark.parametrize(
    ("version", "supported"),
    [("1.13.1", False), ("2.7.1+cu126", False), ("2.8.0a0+5228986.nv25.6", True), ("2.10.0", True)],
)
def test_an_old_torch_is_named_at_import_without_loading_it(tmp_path, version, supported):
    metadata = tmp_path / "torch-0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(f"Name: torch\nVersion: {version}\n")
    refusal = f"itw needs torch 2.8 or newer, but torch {version} is installed"
    output = run(sys.executable, "-c", IMPORT, cwd=tmp_path).output
    assert ("imported" if supported else refusal) in output


def test_operations_on_lists():
    tensors, copies = [torch.tensor([3.0, 4.0])], [torch.zeros(2)]
    _compat.foreach_mul_(tensors, 2)
    _compat.foreach_copy_(copies, tensors)
    assert list(_compat.foreach_norm(copies)) == [10]
    assert _compat.edit_count(copies[0]) == 1
    _compat.foreach_add_(tensors, copies, alpha=2)
    _compat.foreach_lerp_(tensors, copies, 0.5)
    assert tensors[0].tolist() == [12, 16]
    assert _compat.is_view(copies[0][:1]) and not _compat.is_view(copies[0])


@pytest.mark.filterwarnings("error")
def test_what_surrounds_an_optimizers_step():
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(2))])
    scheduler, others = torch.optim.lr_scheduler.StepLR(optimizer, 1), _compat.step_hooks(optimizer)
    optimizer.register_step_pre_hook(print)
    optimizer.register_step_post_hook(repr)
    assert set(_compat.step_hooks(optimizer)) == {print, repr, *others}
    _compat.note_step(optimizer)
    scheduler.step()
    assert not _compat.is_profiling()


def test_what_torchs_clipping_measures_can_be_seen():
    weight, seen = nn.Parameter(torch.ones(2)), []
    weight.grad = torch.ones(2)
    with contextlib.ExitStack() as undo:
        fsdp_compat.before_total_norm(seen.extend, undo)
        nn.utils.clip_grad_norm_(weight, 1)
    nn.utils.clip_grad_norm_(weight, 1)
    assert [id(each) for each in seen] == [id(weight.grad)]


def test_edits_can_go_uncounted():
    tensors = [torch.zeros(1), torch.zeros(1)]
    with _compat.edits_uncounted(tensors):
        tensors[1].add_(1)
    assert _compat.edit_count(tensors[1]) == 0


def test_an_optimizers_hooks_can_be_put_next_to_its_step():
    optimizer, order = p.sgd(p.network()), []
    before = optimizer.register_step_pre_hook(lambda *_: order.append(2))
    optimizer.register_step_pre_hook(lambda *_: order.append(1))
    optimizer.register_step_post_hook(lambda *_: order.append(4))
    after = optimizer.register_step_post_hook(lambda *_: order.append(3))
    _compat.run_next_to_step(optimizer, before, after)
    optimizer.step()
    assert order == [1, 2, 3, 4]
    assert _compat.has_state_dict_hooks(optimizer)
    assert _compat.with_step_hooks(optimizer, print) is print


def test_what_a_hook_can_learn_of_its_backward_pass():
    weight, passes, ends = nn.Parameter(torch.ones(())), [], []

    def hook(gradient):
        passes.append((_compat.backward_pass_id(), _compat.accumulates_gradients()))
        _compat.after_backward_pass(lambda: ends.append(weight.grad is not None))

    loss = weight * 2
    loss.register_hook(hook)
    torch.autograd.grad(loss, weight, retain_graph=True)
    loss.backward()
    assert passes[0][0] != passes[1][0]
    assert [accumulates for _, accumulates in passes] == ends == [False, True]


def test_a_pass_tells_whether_it_keeps_its_graph_and_has_its_id_to_the_end():
    weight, seen = nn.Parameter(torch.ones(())), []

    def hook(gradient):
        keeps, number = _compat.keeps_graph(), _compat.backward_pass_id()
        _compat.after_backward_pass(
            lambda: seen.append((keeps, _compat.backward_pass_id() - number))
        )

    loss = weight * 2
    loss.register_hook(hook)
    loss.backward(retain_graph=True)
    loss.backward()
    assert seen == [(True, 0), (False, 0)]


def test_stepping_outside_a_function_transform():
    seen = []

    def look(point):
        with _compat.outside_transforms():
            plain = torch.ones(2).view(2)
        seen.extend([_compat.is_transformed(), plain])
        return point.sum()

    torch.func.grad(look)(torch.ones(2))
    assert seen[0] and not _compat.is_transformed() and seen[1].data_ptr()


def test_tables_of_hooks():
    layer = nn.Linear(1, 1)
    layer.register_load_state_dict_post_hook(print)
    layer.weight.register_hook(abs)
    layer.weight.register_post_accumulate_grad_hook(print)
    tables = _compat.load_state_dict_post_hooks(layer), *fsdp_compat.gradient_hooks(layer.weight)
    assert [list(table.values()) for table in tables] == [[print], [abs], [print]]
    fsdp_compat.share_gradient_hooks(layer.weight, layer.bias)
    (-layer.bias).backward()
    assert layer.bias.grad == 1 and fsdp_compat.gradient_hooks(layer.bias) == tables[1:]


@on(["ddp"])
def test_ddps_reducer(job):
    def work(spec):
        with itw.get_strategy(spec) as strategy:
            layer, rank = nn.Linear(1, 1, bias=False), strategy.global_rank()
            layer.register_buffer("rank", torch.zeros(()))
            ddp = DistributedDataParallel(layer)
            _compat.ddp_stop_buffer_broadcasts(ddp)
            layer.rank.fill_(rank)
            loss = ddp(torch.tensor([2.0 * rank])).sum()
            assert layer.rank == rank

            def gradient():
                layer.zero_grad()
                loss.backward(retain_graph=True)
                return layer.weight.grad.item()

            assert gradient() == 1 and not _compat.ddp_is_reducing(ddp)
            _compat.ddp_prepare_backward(ddp)
            assert gradient() == 1
            _compat.ddp_prepare_backward(ddp)
            _compat.ddp_remove_hooks(ddp)
            return gradient()

    assert job.run(work) == [0, 2]


@on(["fsdp"])
def test_fsdp_averages_parameters_that_only_some_workers_use(job):
    class Either(nn.Module):
        def __init__(self):
            super().__init__()
            self.weights = nn.ParameterList([torch.ones(2), torch.ones(4)])

        def forward(self, index):
            return (index + 1) * self.weights[index].sum()

    def work(spec):
        from torch.distributed.device_mesh import DeviceMesh

        with itw.get_strategy(spec) as strategy, contextlib.ExitStack() as undo:
            model = Either()
            mesh = DeviceMesh.from_group(torch.distributed.group.WORLD, "cpu")
            fsdp_compat.shard_unit(model, mesh, False, undo)
            fsdp_compat.initialize_root(model)
            model(strategy.global_rank()).backward()
            gradients = [fsdp_compat.local_elements(each.grad).tolist() for each in model.weights]
            shard = model.weights[0]
            storage = fsdp_compat.storage_id(shard)
            shard.data.mul_(2)
            assert fsdp_compat.storage_id(shard) == storage
            shard.data = shard.data * 2
            assert fsdp_compat.storage_id(shard) != storage
            return gradients

    assert job.run(work) == [[[0.5], [1, 1]]] * 2


@on(["zero2", "zero3"])
def test_deepspeeds_private_names(job):
    def work(spec):
        model = p.network()
        with itw.get_strategy(spec) as strategy:
            strategy.distributed(model, p.sgd(model))
            engine = strategy.runtime.replicas[0].engine
            # itw's flag would be set in silence on an engine that no longer reads it.
            assert "_running_engine_backward" in type(engine).__init__.__code__.co_names
            for when in ("backward", "forward"):
                assert hasattr(engine, f"_{when}_prologue") and hasattr(engine, f"_{when}_epilogue")
            if strategy.shards_parameters:
                model[0].weight.all_gather()
                engine.optimizer.parameter_offload.partition_all_parameters()
                return sum(weight.numel() for weight in model.parameters())
            assert hasattr(engine.optimizer, "_wait_for_offload_copies")
            return 0

    assert job.run(work) == [0, 0]


def test_lbfgs_steps_what_is_put_into_its_group_and_keeps_its_state_under_the_first():
    own, copy = torch.zeros(2), torch.zeros(2)
    optimizer = torch.optim.LBFGS([own], max_iter=1)
    optimizer.param_groups[0]["params"][:], copy.grad = [copy], torch.ones(2)
    optimizer.step(lambda: 1.0)
    assert copy.any() and not own.any()
    assert optimizer.state[copy].keys() >= {"old_dirs", "old_stps", "ro", "prev_flat_grad"}


def test_the_compiler_can_be_told_to_cut_graphs():
    def pieces():
        graphs = []
        torch.compiler.reset()
        compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
        p.assert_same(compiled(inputs), model(inputs))
        return len(graphs)

    # Four layers of 1 MiB in one storage, as under ZeRO. The last is always a piece by itself.
    model = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(4)))
    nn.utils.vector_to_parameters(torch.randn(4 * 512 * 512) / 32, model.parameters())
    inputs = torch.ones(512)
    for size, count in [(1, 4), (3 << 20, 2), (None, 1)]:
        with _compat.compiler_cuts_graphs(lambda size=size: size):
            assert pieces() == count
    assert pieces() == 1
