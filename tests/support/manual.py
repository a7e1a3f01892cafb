"""Read the examples out of the manual's pages."""

import re

import pytest

from tests.support.processes import ROOT

TUTORIAL, TUTORIAL_FILES = ROOT / "docs/tutorial.md", ROOT / "use_cases/tutorial"
_NUMBER = r"\d+(?:[.,]\d+)*"


def blocks(page, *languages):
    return re.findall(rf"^```(?:{'|'.join(languages)})\n(.*?)^```", page.read_text(), re.M | re.S)


def side(diff, sign):
    """The file before a diff for "-", and after it for "+"."""
    return "".join(f"{line[1:]}\n" for line in diff.splitlines() if line[:1] in (sign, " ", ""))


def tutorial_steps():
    """Each command, with the output that the page shows for it."""
    return dict(block[2:].split("\n", 1) for block in blocks(TUTORIAL, "console"))


def assert_shows(output, shown):
    """Each shown line is there, with its losses. Other numbers, hosts and `...` may differ."""
    for line in set(shown.splitlines()) - {"..."}:
        pattern = re.escape(re.sub(rf"\.\.\.|(?<=host )\w+|{_NUMBER}(?= samples/s)", "…", line))
        if "Epoch" not in line:
            pattern = re.sub(r"\d+", "…", pattern)
        loss = r"(?<=loss\\ )\d\\\.\d+"
        found = re.search(re.sub(loss, r"(\\S+)", pattern).replace("…", ".+"), output)
        assert found, f"{line!r} is not in:\n{output}"
        losses = [float(text) for text in re.findall(rf"loss ({_NUMBER})", line)]
        # One in the last of four printed digits.
        assert [float(text) for text in found.groups()] == pytest.approx(losses, rel=1e-3)
