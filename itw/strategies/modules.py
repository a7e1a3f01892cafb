"""Helpers on modules that several engines need."""

import contextlib
import fnmatch
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from itw.data.batches import map_tensors, tensors_in
from itw.errors import ConfigurationError
from itw.strategies._compat import is_view

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)


class Holder(nn.Module):
    """What an engine wraps in place of the user's modules.

    Passing a result through it tells the engine that a backward pass may follow. The user keeps
    their own module, and may call it, or any part of it, any number of times before that.
    """

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, result: Callable[[], Any]) -> Any:
        # A function, because engines treat tensor arguments as the model's inputs.
        return result()


def safe_to_hook(output: Any) -> Any:
    """A module's output, with copies in place of its views, such as a `Linear`'s on sequences.

    Engines learn of a backward pass from hooks on outputs. A view loses its hooks when it is
    changed in place, as by `x += residual`.
    """

    def at_risk(tensor: Tensor) -> bool:
        return tensor.requires_grad and is_view(tensor)

    if not any(map(at_risk, tensors_in(output))):
        return output
    return map_tensors(output, lambda tensor: tensor.clone() if at_risk(tensor) else tensor)


def callable_parts(module: nn.Module) -> list[nn.Module]:
    """The module itself, or the members of a container that has no forward of its own."""
    if type(module) in (nn.ModuleList, nn.ModuleDict):
        return [part for child in module.children() for part in callable_parts(child)]
    return [module]


def find_blocks(
    root: nn.Module, patterns: Sequence[str] | None = None, *, strict: bool = True
) -> list[nn.Module]:
    """The modules whose name or class matches. With `strict`, each pattern must match one.

    By default they are those that a model names in `_no_split_modules`, as one from transformers
    does, and elsewhere the outermost members of lists.
    """
    if patterns is None:
        named = set(_unsplit(root, frozenset()))
        parts = callable_parts(root)
        return list(dict.fromkeys(block for part in parts for block in _members(part, named)))
    found: dict[nn.Module, None] = {}
    for pattern in patterns:
        hits = [
            module
            for part in callable_parts(root)
            for name, module in part.named_modules()
            if name and not isinstance(module, _CONTAINERS)
            if _class_name(module) == pattern or matches(name, pattern)
        ]
        if strict and not hits:
            classes = sorted({type(module).__name__ for module in root.modules()})
            raise ConfigurationError(
                f"{pattern!r} matches no module. Give a module's name, such as 'layers.*', or "
                f"one of these classes: {', '.join(classes)}."
            )
        found |= dict.fromkeys(hits)
    return list(found)


def _class_name(module: nn.Module) -> str:
    """As the user knows it: FSDP gives each block a subclass of its own."""
    kinds = type(module).__mro__
    return next(k for k in kinds if not k.__module__.startswith("torch.distributed.fsdp")).__name__


def owning_their_parameters(root: nn.Module, blocks: list[nn.Module]) -> list[nn.Module]:
    """The blocks that share no parameter with the rest of the model."""
    uses = Counter(map(id, (p for _, p in root.named_parameters(remove_duplicate=False))))

    def owns(block: nn.Module) -> bool:
        own = Counter(id(p) for _, p in block.named_parameters(remove_duplicate=False))
        return all(uses[key] == count for key, count in own.items())

    return [block for block in blocks if owns(block)]


@contextlib.contextmanager
def changes_recorded(root: nn.Module, undo: contextlib.ExitStack) -> Iterator[None]:
    """Have `undo` take back the classes, attributes, hooks and parameters swapped in inside."""
    before = [
        (m, type(m), _marks(m), m._parameters, dict(m._parameters.items())) for m in root.modules()
    ]
    for parameter in root.parameters():
        undo.callback(_keep_only, vars(parameter), set(vars(parameter)))
    yield
    for module, kind, marks, container, parameters in before:
        undo.callback(_restore_parameters, module, container, parameters)
        undo.callback(_restore, module, kind, _marks(module) - marks)


def _keep_only(attributes: dict[str, Any], names: set[str]) -> None:
    for name in set(attributes) - names:
        del attributes[name]


def _marks(module: nn.Module) -> set[tuple[str, Any]]:
    marks: set[tuple[str, Any]] = {(name, None) for name in vars(module)}
    for name, hooks in vars(module).items():
        if isinstance(name, str) and "_hooks" in name and isinstance(hooks, dict):
            marks |= {(name, key) for key in hooks}
    return marks


def _restore_parameters(module: nn.Module, container: Any, parameters: dict[str, Any]) -> None:
    """A scripted module's container is a view of what its compiled code reads."""
    vars(module)["_parameters"] = container
    for name, parameter in parameters.items():
        container[name] = parameter


def _restore(module: nn.Module, kind: type, added: set[tuple[str, Any]]) -> None:
    object.__setattr__(module, "__class__", kind)
    attributes = vars(module)
    for name, hook in added:
        if hook is None:
            attributes.pop(name, None)
        else:
            attributes.get(name, {}).pop(hook, None)


def _members(module: nn.Module, named: set[nn.Module]) -> Iterator[nn.Module]:
    listed = isinstance(module, nn.ModuleList | nn.Sequential)
    for child in module.children():
        is_member = listed and not isinstance(child, _CONTAINERS) and _has_parameters(child)
        if child in named or (is_member and named.isdisjoint(child.modules())):
            yield child
        else:
            yield from _members(child, named)


def _unsplit(module: nn.Module, classes: frozenset[str]) -> Iterator[nn.Module]:
    classes |= frozenset(getattr(module, "_no_split_modules", None) or ())
    for child in module.children():
        # Prompt tuning and multimodal models look tokens up in embeddings without calling them.
        names = {kind.__name__ for kind in type(child).__mro__ if "Embed" not in kind.__name__}
        if classes & names and _has_parameters(child):
            yield child
        else:
            yield from _unsplit(child, classes)


def _has_parameters(module: nn.Module) -> bool:
    return any(True for _ in module.parameters())


def matches(name: str, pattern: str) -> bool:
    # A star stays within one level, so that `layers.*` means the layers and not their insides.
    names, patterns = name.split("."), pattern.split(".")
    return len(names) == len(patterns) and all(map(fnmatch.fnmatchcase, names, patterns))
