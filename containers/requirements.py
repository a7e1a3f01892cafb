"""Print what itw and some of its extras require: `requirements.py SETUP_CFG EXTRA,EXTRA`.

The image installs this list before it copies the source, so an edit does not install it again.
"""

import configparser
import sys


def requirements(setup_cfg: str, extras: list[str]) -> list[str]:
    setup = configparser.ConfigParser()
    setup.read(setup_cfg)
    known = setup["options.extras_require"]
    if unknown := [name for name in extras if name not in known]:
        sys.exit(f"EXTRAS names {', '.join(unknown)}. Choose from: {', '.join(known)}.")
    lists = [setup["options"]["install_requires"], *(known[name] for name in extras)]
    return sorted({line for text in lists for line in text.splitlines() if line})


if __name__ == "__main__":
    print("\n".join(requirements(sys.argv[1], [name for name in sys.argv[2].split(",") if name])))
