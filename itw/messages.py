"""How itw speaks to the user: a line on stderr, or a Python warning."""

from __future__ import annotations

import sys
import warnings


class ItwWarning(UserWarning):
    """Training goes on, but not quite as asked."""


def notice(text: str) -> None:
    # One write, so that lines from several workers do not interleave.
    sys.stderr.write(f"itw: {text}\n")
    sys.stderr.flush()


def warn(text: str) -> None:
    warnings.warn(text, ItwWarning, stacklevel=2)
