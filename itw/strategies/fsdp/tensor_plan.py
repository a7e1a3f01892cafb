"""Read a tensor-parallel plan against a model: which layers are split, and how."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from itw.cluster.mesh import divisors
from itw.errors import ConfigurationError, UnsupportedError
from itw.strategies.modules import callable_parts, matches

STYLES = {
    "colwise": ("colwise", False),
    "rowwise": ("rowwise", False),
    "colwise_gather_output": ("colwise", True),
    # transformers' other words for them. A rowwise layer takes a whole input or a split one.
    "colwise_rep": ("colwise", True),
    "embedding_colwise": ("colwise", True),
    "embedding_rowwise": ("rowwise", False),
    "rowwise_rep": ("rowwise", False),
    "rowwise_split_input": ("rowwise", False),
}
"""Each style's direction, and whether it asks for a whole output."""
_STAYS_WHOLE = ("replicated_with_grad_allreduce", "mla_kv_a_proj")
_HEAD_SIZES = ("head_dim", "head_size", "attention_head_size", "key_value_proj_dim")
_HEAD_COUNTS = (
    *("num_heads", "n_heads", "n_head", "nhead", "heads", "num_attention_heads"),
    *("num_key_value_heads", "num_kv_heads", "n_kv_heads", "all_head_size"),
)


@dataclass
class Split:
    """How one linear layer or embedding is split."""

    name: str
    layer: Any
    is_colwise: bool
    gathers: bool
    """Whether a colwise layer's output is made whole."""
    unit: nn.Module
    """The module that the plan names: the layer, or its LoRA wrapper."""

    @property
    def dim(self) -> int:
        """Of the weight. A linear layer keeps it transposed."""
        return int(self.is_colwise == isinstance(self.layer, nn.Embedding))

    def cuts(self) -> Iterator[tuple[Tensor, int]]:
        yield self.layer.weight, self.dim
        if self.is_colwise and getattr(self.layer, "bias", None) is not None:
            yield self.layer.bias, 0


@dataclass
class Plan:
    """All that is split in one model."""

    splits: list[Split] = field(default_factory=list)
    regions: dict[nn.Module, str] = field(default_factory=dict)
    """The modules inside which activations stay split, and their names."""
    head_counts: list[tuple[nn.Module, str]] = field(default_factory=list)
    """The attributes by which a module reshapes such activations."""
    matched: set[str] = field(default_factory=set)
    left_whole: list[str] = field(default_factory=list)
    """What the model's own plan names but itw cannot split."""

    def cuts(self) -> dict[Tensor, int]:
        """The dimension along which each split parameter is cut."""
        return dict(cut for split in self.splits for cut in split.cuts())


def read(module: nn.Module, given: Mapping[str, str] | None, width: int) -> Plan:
    """The user's plan, or else the model's own, for so many workers."""
    plan, found = Plan(), dict[nn.Module, Split]()
    names = {part: name for name, part in module.named_modules()}
    parents: dict[nn.Module, nn.Module] = {}
    for part in names:  # A list's members belong to the module that calls them.
        caller = parents.get(part, part) if callable_parts(part) != [part] else part
        parents |= dict.fromkeys(part.children(), caller)
    for root, patterns in _own_plans(module) if given is None else _given(module, given):
        for name, unit in root.named_modules():
            hits = [each for each in patterns if name and matches(name, each)]
            plan.matched.update(hits)
            if not hits or patterns[hits[0]] in _STAYS_WHOLE:
                continue
            splits = list(_splits_of(unit, patterns[hits[0]], names))
            if splits and not isinstance(parents[unit], nn.MultiheadAttention):
                found |= {split.layer: split for split in splits}
            elif given is None:
                plan.left_whole.append(names[unit])
            else:
                raise UnsupportedError(
                    f"tensor_plan's {hits[0]!r} matches {names[unit]}, a {type(unit).__name__}. "
                    "Only a plain nn.Linear or nn.Embedding that the model calls can be split, "
                    "with or without LoRA. Leave it out of the plan."
                )
    _follow_ties(found, names, plan if given is None else None)
    plan.splits = [found[layer] for layer in names if layer in found]
    _pair(plan, names, parents)
    _require_division(plan, parents, width)
    return plan


def linear_patterns(module: nn.Module) -> list[str]:
    """The patterns that a plan for this model could have."""
    named = (pair for part in callable_parts(module) for pair in part.named_modules())
    names = [name for name, layer in named if name and _is_plain(layer)]
    return list(dict.fromkeys(re.sub(r"(?<=\.)\d+(?=\.)", "*", name) for name in names))


def _given(module: nn.Module, patterns: Mapping[str, str]) -> list[tuple[nn.Module, Any]]:
    return [(part, patterns) for part in callable_parts(module)]


def _own_plans(module: nn.Module) -> Iterator[tuple[nn.Module, Any]]:
    """The outermost model from transformers has its inner ones' plans in its own."""
    if patterns := vars(module).get("_tp_plan"):
        yield module, patterns
    else:
        for child in module.children():
            yield from _own_plans(child)


def _is_plain(layer: Any) -> bool:
    if not isinstance(layer, nn.Linear | nn.Embedding):
        return False
    if type(layer).forward is nn.Embedding.forward:
        plain = not (layer.sparse or layer.max_norm or layer.scale_grad_by_freq)
    else:
        plain = type(layer).forward is nn.Linear.forward
    return plain and layer._parameters.get("weight") is not None


def _splits_of(unit: Any, style: str, names: Mapping[nn.Module, str]) -> Iterator[Split]:
    if style not in STYLES:
        return
    is_colwise, layers = STYLES[style][0] == "colwise", [unit]
    if isinstance(getattr(unit, "base_layer", None), nn.Linear) and hasattr(unit, "lora_A"):
        # Of LoRA's two factors, the one that faces the split side. DoRA needs whole weights.
        factors = (unit.lora_B if is_colwise else unit.lora_A).values()
        layers = [] if len(unit.lora_magnitude_vector) else [unit.base_layer, *factors]
    for layer in layers if all(map(_is_plain, layers)) else ():
        gathers = is_colwise and (STYLES[style][1] or isinstance(layer, nn.Embedding))
        yield Split(names[layer], layer, is_colwise, gathers, unit)


def _follow_ties(
    found: dict[nn.Module, Split], names: Mapping[nn.Module, str], own: Plan | None
) -> None:
    """A shared weight is cut one way, so an embedding follows the layer that it is tied to."""
    split_of = {split.layer.weight: split for split in found.values()}
    for holder, name in names.items():
        for split in filter(None, map(split_of.get, holder.parameters(recurse=False))):
            if holder not in found and isinstance(holder, nn.Embedding) and _is_plain(holder):
                found[holder] = Split(name, holder, split.dim == 1, split.dim == 1, holder)
            if holder in found and found[holder].dim == split.dim:
                continue
            if own is None:
                raise ConfigurationError(
                    f"tensor_plan splits {split.name}, whose weight {name} shares. Split that "
                    "weight in the same direction in both, or in neither."
                )
            own.left_whole.append(split.name)
            for layer in [each for each in found if each.weight is split.layer.weight]:
                del found[layer]


def _pair(
    plan: Plan, names: Mapping[nn.Module, str], parents: Mapping[nn.Module, nn.Module]
) -> None:
    """A colwise output stays split only on its way to a rowwise layer."""
    linear = {s.unit: s for s in reversed(plan.splits) if isinstance(s.layer, nn.Linear)}
    units = [linear[unit] for unit in names if unit in linear]
    regions = {}
    for at, split in enumerate(units):
        parent, size = parents[split.unit], split.layer.out_features
        # A gated MLP may list its second projection last.
        earlier = () if isinstance(parent, nn.Sequential) else units[:at]
        candidates = (
            *(s for s in units[at:] if parents[s.unit] is parent),
            *(s for s in earlier if parents[s.unit] is parent and s.layer.in_features == size),
            *(s for s in units[at:] if s.layer.in_features == size),
        )
        partners = (s for s in candidates if not s.is_colwise)
        if split.is_colwise and not split.gathers and (partner := next(partners, None)):
            inside = _ancestors(partner.unit, parents)
            around = (each for each in _ancestors(split.unit, parents) if each in inside)
            regions[split.unit] = next((m for m in around if callable_parts(m) == [m]), None)
    for split in plan.splits:
        split.gathers = split.is_colwise and split.unit not in regions
    plan.regions = {region: names[region] for region in regions.values() if region is not None}
    plan.head_counts = [
        (parent, name)
        for parent in dict.fromkeys(map(parents.__getitem__, regions))
        for name in _HEAD_COUNTS
        if type(vars(parent).get(name)) is int
    ]


def _ancestors(module: nn.Module, parents: Mapping[nn.Module, nn.Module]) -> list[nn.Module]:
    return [parents[module], *_ancestors(parents[module], parents)] if module in parents else []


def _require_division(plan: Plan, parents: Mapping[nn.Module, nn.Module], width: int) -> None:
    """What stays split must be even, so that every worker has whole heads."""
    counts: dict[str, int] = {}
    queries: dict[nn.Module, int] = {}
    for split in (each for each in plan.splits if each.is_colwise and not each.gathers):
        parent, features = parents[split.unit], split.layer.out_features
        size = next(filter(None, (vars(parent).get(name) for name in _HEAD_SIZES)), None)
        # A layer that is wider than its module's first is part of an MLP, and has no heads.
        attends = features <= queries.setdefault(parent, features)
        if attends and type(size) is int and features % size == 0:
            counts[f"{split.name} has {features // size} heads"] = features // size
        for name in (name for owner, name in plan.head_counts if owner is parent):
            counts[f"{split.name} has {name} {vars(parent)[name]}"] = vars(parent)[name]
        counts[f"{split.name} has {features} output features"] = features
    sizes = {split.name: split.layer.weight.shape[split.dim] for split in plan.splits}
    problems = [f"{text}, which it does not divide" for text, n in counts.items() if n % width]
    problems += [f"{name} has only {n} to share out" for name, n in sizes.items() if n < width]
    if problems:
        least, common = min(sizes.values()), math.gcd(*counts.values())
        valid = [n for n in (divisors(common) if counts else range(1, least + 1)) if n <= least]
        raise ConfigurationError(
            f"tensor_parallel is {width}, but {problems[0]}. This model allows: "
            f"{', '.join(map(str, valid))}."
        )
