"""`roll_call.py NAME [STRATEGY [OTHER]]` joins its launch and writes NAME.json: who is in it.

Given OTHER, it stays until OTHER.json exists too, so that both launches are alive at once.
"""

import json
import socket
import sys
import time
from pathlib import Path

import psutil

import itw


def listening():
    sockets = psutil.Process().net_connections("tcp")
    return [list(entry.laddr) for entry in sockets if entry.status == psutil.CONN_LISTEN]


def main(name, strategy_name="ddp", other=None):
    with itw.get_strategy(strategy_name) as strategy:
        me = {"host": socket.gethostname(), "name": name, "listening": listening()}
        members = strategy.allgather_obj(me)
        if strategy.is_main_worker:
            Path(f"{name}.json").write_text(json.dumps(members))
        while other and not Path(f"{other}.json").exists():
            time.sleep(0.1)


if __name__ == "__main__":
    main(*sys.argv[1:])
