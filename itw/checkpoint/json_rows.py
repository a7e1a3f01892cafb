"""The history as JSON text, of which each save encodes only what is new."""

import copy
import json
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from itw.checkpoint.encoding import encode


class JsonRows:
    """For a list that grows at its end, though any of its rows may be changed."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._rows: list[Any] = []
        self._texts: list[str] = []

    def text(self, rows: list[Any]) -> str | None:
        """What `encode` makes of the rows, as text. None if they hold a tensor."""
        # The last that was seen may have got further columns since.
        seen = len(self._rows)
        kept = next(n for n in (seen, max(seen - 1, 0), 0) if _equal(rows[:n], self._rows[:n]))
        del self._rows[kept:], self._texts[kept:]
        tensors: dict[str, Tensor] = {}
        for at in range(kept, len(rows)):
            encoded = encode(rows[at], f"{self._path}/{at}", tensors)
            if tensors:
                return None
            self._rows.append(copy.deepcopy(rows[at]))
            self._texts.append(json.dumps(encoded))
        return f"[{', '.join(self._texts)}]"


def dumps_with(tree: Mapping[str, Any], texts: Mapping[str, Any]) -> str:
    """`json.dumps` of two trees merged, of which the second has JSON text for its leaves."""
    members = [json.dumps({key: tree[key] for key in tree if key not in texts})[1:-1]]
    for key, text in texts.items():
        value = text if isinstance(text, str) else dumps_with(tree.get(key, {}), text)
        members.append(f"{json.dumps(key)}: {value}")
    return f"{{{', '.join(filter(None, members))}}}"


def _equal(rows: list[Any], others: list[Any]) -> bool:
    try:
        return rows == others
    except (RuntimeError, ValueError):  # A value has become an array.
        return False
