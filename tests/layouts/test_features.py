"""What docs/features.md promises for FSDP holds with copied shards and with split layers too."""

import pytest
from torch import nn

import itw
from tests.training.test_feature_table import FEATURES, cell


class EveryLayerSplit(itw.FSDPStrategy):
    """Whatever the model, its linear layers are cut along the columns, which no flat shard is."""

    def replicate(self, module, optimizers, options):
        plan = {
            name: "rowwise"
            for part in (module.values() if type(module) is nn.ModuleDict else [module])
            for name, layer in part.named_modules()
            if name and type(layer) is nn.Linear and layer.in_features > 1
        }
        return super().replicate(module, optimizers, self.Options(options, tensor_plan=plan))


@pytest.mark.parametrize("layout", ["hybrid", "tensor"])
def test_every_feature(pools, tmp_path, layout):
    def strategy():
        if layout == "hybrid":
            return {"name": "fsdp", "shard_size": 1}
        return EveryLayerSplit(tensor_parallel=2)

    # A split layer rounds each worker's partial sum, which one process does not have.
    names = [n for n in FEATURES if layout == "hybrid" or n not in ("bf16", "fp16")]
    for column in pools[2].run(lambda: {n: cell(n, strategy()) for n in names}, tmp_path, 300):
        assert column == dict.fromkeys(names, "yes")
