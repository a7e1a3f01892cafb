"""Hand the trainer's modules and optimizers to the strategy."""

from contextlib import ExitStack

from torch import Tensor, nn
from torch.optim import Optimizer

from itw.checkpoint.inventory import Inventory
from itw.config.training import TrainingConfiguration
from itw.errors import ConfigurationError, UnsupportedError
from itw.strategies import checks
from itw.strategies.base import TorchDistributedStrategy
from itw.strategies.shards import stepped_by
from itw.strategies.stand_in import as_given
from itw.strategies.trainable import set_aside
from itw.trainers.bitwise import refuse_inexact_layers
from itw.trainers.features import apply_features

_WORTH_SHARDING = 1 << 20


def before_wrap(
    strategy: TorchDistributedStrategy,
    config: TrainingConfiguration,
    undo: ExitStack,
    module: nn.Module,
    optimizers: list[Optimizer],
) -> None:
    """Called by the strategy, also when the user's own code distributes a module."""
    if optimizers:
        set_aside_the_rest(module, stepped_by(*optimizers), undo)
    refuse_inexact_layers(module, config)
    apply_features(module, config, strategy, undo)


def set_aside_the_rest(module: nn.Module, stepped: set[Tensor], undo: ExitStack) -> None:
    """Their gradients would be computed, averaged and clipped along, for nothing."""
    for parameter in module.parameters():
        if parameter.requires_grad and parameter not in stepped:
            set_aside(parameter, undo)


def distribute(strategy: TorchDistributedStrategy, inventory: Inventory, *, trains: bool) -> None:
    """Modules that share an optimizer or a parameter are distributed together."""
    runtime = strategy.runtime
    inventory.optimized()
    wrapped = [as_given(each) for replica in runtime.replicas for each in replica.optimizers]
    modules = {n: m for n, m in inventory.outermost().items() if not runtime.replica_of(m)}
    optimizers = {n: o for n, o in inventory.optimizers.items() if o not in wrapped}
    holdings: dict[str, set[Tensor]] = {n: set(m.parameters()) for n, m in modules.items()}
    for name, optimizer in optimizers.items():
        if not stepped_by(optimizer) <= set().union(*holdings.values()):
            raise ConfigurationError(
                f"{name} trains a module that was distributed without it. Pass it to "
                "strategy.distributed() too, or leave that call to the trainer."
            )
    holdings |= {name: stepped_by(optimizer) for name, optimizer in optimizers.items()}
    connected = _connected(holdings)
    trained = [names for names in connected if not optimizers.keys().isdisjoint(names)]
    runtime.has_one_model = len(trained) == 1 and not runtime.replicas
    for names in connected:
        members = {name: modules[name] for name in names if name in modules}
        if steppers := [optimizers[name] for name in names if name in optimizers]:
            strategy.distributed(as_one(members), steppers)
            continue
        for module in members.values():
            checks.require_same_model(module, strategy)
        if members and _sharded_as_frozen(strategy, members):
            continue
        for name, module in members.items():
            runtime.place(module)
            if trains and any(p.requires_grad for p in module.parameters()):
                runtime.tell(f"No optimizer holds {name}'s parameters, so it is not trained.")
    strategy._check_models()


def _sharded_as_frozen(strategy: TorchDistributedStrategy, members: dict[str, nn.Module]) -> bool:
    """A small one stays whole, so that a single worker may call it."""
    parameters = list(as_one(members).parameters())
    is_large = sum(each.numel() for each in parameters) >= _WORTH_SHARDING
    if not (strategy.shards_parameters and is_large) or any(p.requires_grad for p in parameters):
        return False
    try:
        strategy._shard_frozen(as_one(members))
    except UnsupportedError as error:
        strategy.runtime.tell(f"{', '.join(members)} stays whole on each worker. {error}")
        return False
    return True


def as_one(members: dict[str, nn.Module]) -> nn.Module:
    if len(members) == 1:
        return next(iter(members.values()))
    together = nn.ModuleDict()
    # Directly, since a trainer's attribute may have a name that ModuleDict would refuse.
    together._modules.update(members)
    return together


def _connected(holdings: dict[str, set[Tensor]]) -> list[list[str]]:
    """Group the names whose sets overlap, keeping their order."""
    groups: list[list[str]] = []
    for name, held in holdings.items():
        touching = [g for g in groups if any(not held.isdisjoint(holdings[other]) for other in g)]
        joined = {name, *(other for group in touching for other in group)}
        groups = [group for group in groups if group not in touching]
        groups.append([other for other in holdings if other in joined])
    return sorted(groups, key=lambda group: list(holdings).index(group[0]))
