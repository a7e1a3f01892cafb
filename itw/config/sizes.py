"""Amounts of memory, as people write them."""

from typing import Any

from pydantic import ByteSize, TypeAdapter, ValidationError

from itw.errors import ConfigurationError

_SMALLEST_BARE_NUMBER = 10_000


def bytes_in(given: Any, name: str) -> int:
    """Read `80GB`, `1.5 GiB` or a number of bytes. A bare 80 could be meant in any unit."""
    text = str(given).strip()
    try:
        count = TypeAdapter(ByteSize).validate_python(text) if _is_one_amount(text) else 0
    except ValidationError:
        count = 0
    if not count or (count < _SMALLEST_BARE_NUMBER and not text[-1].isalpha()):
        raise ConfigurationError(f"{name} is {given!r}. Write an amount and its unit, like 80GB.")
    return int(count)


def _is_one_amount(text: str) -> bool:
    """pydantic would pass over what follows the first amount, and so read `1,5GB` as one byte."""
    return text.rstrip("KMGTPIBkmgtpib").rstrip().replace(".", "", 1).isdecimal()
