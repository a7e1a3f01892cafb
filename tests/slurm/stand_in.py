"""Treats a job script as a trainer does, but starts in milliseconds.

`stand_in.py finish` prints its environment, `fail CODE` exits on rank 1, and `wait [SECONDS]`
starts to listen after SECONDS and then runs until it is interrupted, unless it is resuming.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path


def say(text):
    os.write(1, f"{text}\n".encode())


def wait_for_interruption():
    caught = []
    before = {
        number: signal.signal(number, lambda number, _: caught.append(signal.Signals(number).name))
        for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
    }
    say("listening")
    while not caught:
        if time.time() > float(os.environ.get("ITW_DEADLINE", "inf")):
            return "time_limit"
        time.sleep(0.05)
    # Saving takes a while, and the job must wait for it.
    time.sleep(1)
    for number, handler in before.items():
        signal.signal(number, handler)
    return caught[0]


def main(action, *arguments):
    rank = int(os.environ["SLURM_PROCID"])
    report = {**os.environ, "host": os.uname().nodename, "arguments": arguments}
    Path(f"worker-{rank}.json").write_text(json.dumps(report))
    say("started")
    if action == "fail":
        if rank == 1:
            sys.exit(int(arguments[0]))
        time.sleep(600)
    if action == "wait" and "continue_job" not in json.loads(os.environ["ITW_OVERRIDES"]):
        time.sleep(float(arguments[0]) if arguments else 0)
        cause = wait_for_interruption()
        if rank == 0:
            Path(os.environ["ITW_INTERRUPTED_FILE"]).write_text(cause)


if __name__ == "__main__":
    main(*sys.argv[1:])
