"""Whatever is in the reference has a docstring, which names each of its arguments."""

import inspect
import operator
import re

import pytest

import itw
from itw.strategies.moved import MovedToRuntime


def methods(kind):
    """The public methods and properties that itw itself gives a class, but for old spellings."""
    own = [base for base in kind.__mro__ if base.__module__.startswith("itw.")]
    names = {name for base in own if base is not MovedToRuntime for name in vars(base)}
    for name in (name for name in names if not name.startswith("_")):
        member = getattr(kind, name, None)
        written_here = getattr(member, "__module__", "").startswith("itw.")
        if isinstance(member, property) or (inspect.isroutine(member) and written_here):
            yield name, member


def faults(name, function, docstring):
    if not docstring:
        return [f"{name} has no docstring"]
    is_python = inspect.isfunction(function) or inspect.ismethod(function)
    return [
        f"{name} does not describe {argument}"
        for argument in (inspect.signature(function).parameters if is_python else ())
        if argument != "self" and not argument.startswith("_")
        if not re.search(rf"^ +\**{argument}( \(.*\))?:|`{argument}`", docstring, re.M)
    ]


@pytest.mark.parametrize("name", [*itw.__all__, *(f"sample.{each}" for each in itw.sample.__all__)])
def test_a_public_name_describes_itself_and_its_arguments(name):
    value = operator.attrgetter(name)(itw)
    assert value.__doc__
    function = value.__init__ if inspect.isclass(value) else value
    found = faults(name, function, f"{value.__doc__}\n{function.__doc__}")
    for method, member in methods(value) if inspect.isclass(value) else ():
        # An override may leave the description, or that of the arguments, to a base class.
        texts = (getattr(base, method).__doc__ for base in value.__mro__ if method in vars(base))
        found += faults(f"{name}.{method}", member, "\n".join(filter(None, texts)))
    assert not found, "\n".join(sorted(found))
