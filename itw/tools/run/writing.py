"""Write settings as YAML that itw reads back unchanged."""

import re

import yaml

from itw.config.files import parse_value


class _Dumper(yaml.SafeDumper):
    def represent_str(self, data: str) -> yaml.ScalarNode:
        # PyYAML would leave the text "1e-3" bare, and itw would read that back as a number.
        plain = re.fullmatch(r"[^\W\d][\w./-]*", data) and parse_value(data) == data
        return self.represent_scalar("tag:yaml.org,2002:str", data, None if plain else '"')


_Dumper.add_representer(str, _Dumper.represent_str)


def as_yaml(settings: object) -> str:
    return yaml.dump(settings, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def as_word(key: str, value: object) -> str:
    """The `key=value` override that sets exactly this value."""
    flow = yaml.dump([value], Dumper=_Dumper, default_flow_style=True, sort_keys=False, width=2**30)
    return f"{key}={flow.strip()[1:-1]}"
