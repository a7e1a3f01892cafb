"""Which workers a layout puts together, and the layouts that cannot be."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import itw
from itw.cluster.mesh import Mesh, divisors
from tests.support.pool import need_engine, zero

GROUPS = ("tensor", "sample", "partners", "data", "shard", "replicate", "holders")


def test_the_chattiest_groups_are_innermost():
    mesh = Mesh(13, "aaaaaaaabbbbbbbb", tensor_parallel=2, workers_per_sample=2, shard_size="node")
    assert {name: getattr(mesh, name).ranks for name in GROUPS} == {
        "tensor": (12, 13),
        "sample": (13, 15),
        "partners": (12, 13, 14, 15),
        "data": (1, 5, 9, 13),
        "shard": (9, 11, 13, 15),
        "replicate": (5, 13),
        "holders": tuple(range(8, 16)),
    }
    assert (mesh.data_rank, mesh.data_size, mesh.leads) == (3, 4, False)
    assert mesh.of_leaders(range(16)) == [0, 4, 8, 12]


@pytest.mark.parametrize("hosts", ["aaaabbbbcccc", "abcabcabcabc"], ids=["block", "cyclic"])
@pytest.mark.parametrize("sizes", [(4, 1), (2, 2), (1, 4), (2, 1)])
def test_groups_stay_inside_a_node_however_the_ranks_are_dealt(hosts, sizes):
    mesh = Mesh(5, hosts, *sizes, "node")
    assert not (mesh.spans_nodes(mesh.partners) or mesh.spans_nodes(mesh.holders))
    assert mesh.spans_nodes(mesh.replicate)
    whole = Mesh(5, hosts, *sizes)
    assert not whole.spans_nodes(whole.partners)


@given(st.data())
def test_all_workers_agree_on_a_consistent_mesh_for_any_placement(data):
    hosts = data.draw(st.text("abc", min_size=1, max_size=12))
    width = data.draw(st.sampled_from(divisors(len(hosts))))
    parts, shards = (data.draw(st.sampled_from(divisors(len(hosts) // width))) for _ in range(2))
    meshes = [Mesh(rank, hosts, width, parts, shards * width) for rank in range(len(hosts))]
    for rank, mesh in enumerate(meshes):
        for name in GROUPS:
            assert getattr(mesh, name).partition == getattr(meshes[0], name).partition
        # Along one axis, a worker's place on the others stays the same.
        for axes in (("tensor", "sample", "data"), ("tensor", "shard", "replicate")):
            for along in axes:
                for other in map(meshes.__getitem__, getattr(mesh, along).ranks):
                    kept = set(axes) - {along}
                    assert all(getattr(other, a).index == getattr(mesh, a).index for a in kept)
        assert mesh.shard_grid[mesh.replicate.index][mesh.shard.index] == rank
        assert width * parts > 1 or mesh.data_rank == rank


@pytest.mark.parametrize(
    ("hosts", "sizes", "message"),
    [
        ("aaaaaa", {"tensor_parallel": 4}, r"is 4, .* 6 worker\(s\)\. Choose from: 1, 2, 3, 6;"),
        ("aaaaaa", {"tensor_parallel": 2, "workers_per_sample": 2}, "parallel 2.*from: 1, 3;"),
        ("aaaaaa", {"tensor_parallel": 2, "shard_size": 3}, "shard_size is 3.*from: 2, 6;"),
        ("aaaaaa", {"shard_size": 4}, "shard_size is 4.*from: 1, 2, 3, 6;"),
        ("aaaabb", {"shard_size": "node"}, "the nodes have 2 and 4 workers.*from: 1, 2, 3, 6"),
    ],
)
def test_groups_that_do_not_divide_the_workers(hosts, sizes, message):
    with pytest.raises(itw.ConfigurationError, match=message):
        Mesh(0, hosts, **sizes)


@pytest.mark.parametrize(
    ("strategy", "message"),
    [
        ({"name": "ddp", "tensor_parallel": 2}, "no tensor_parallel. These have it: fsdp"),
        ({"name": "ddp", "shard_size": 2}, "These have it: fsdp, and deepspeed with zero_stage 3"),
        ({"name": "horovod", "workers_per_sample": 2}, "These have it: ddp, accelerate and fsdp"),
        (zero(3, tensor_plan={}), "no tensor_plan. These have it: fsdp"),
        (zero(2, shard_size=2), "shard_size needs fsdp, or zero_stage 3, not 2"),
        (
            zero(3, shard_size=2, config={"zero_optimization": {"zero_hpz_partition_size": 4}}),
            "which shard_size sets too",
        ),
        ({"name": "fsdp", "shard_size": "nodes"}, "shard_size: .*a number of workers, or node"),
        ({"name": "fsdp", "shard_size": 0}, "shard_size: .*a number of workers, or node"),
        ({"name": "fsdp", "tensor_plan": {"a": "columnwise"}}, "Did you mean 'colwise'"),
        ({"name": "fsdp", "workers_per_sample": 2}, r"not fit 1 worker\(s\). Choose from: 1;"),
    ],
)
def test_options_that_cannot_be(here, strategy, message):
    need_engine("zero" if strategy["name"] == "deepspeed" else strategy["name"])
    with pytest.raises(itw.ConfigurationError, match=message):
        itw.get_strategy(strategy).init()


def test_workers_with_different_layouts_are_told_so(four):
    def work():
        strategy = itw.get_strategy("ddp")
        own = itw.get_strategy({"name": "ddp", "workers_per_sample": 1 + strategy.is_main_worker})
        with pytest.raises(
            itw.WorkerMismatchError, match="Worker 0 has the layout .* worker 1 has"
        ):
            own.init()
        return own.is_initialized

    assert four(work) == [False] * 4
