"""One worker of a pool: runs each function that the test sends, and sends back the outcome."""

import gc
import os
import sys
import traceback
from multiprocessing.connection import Client

import cloudpickle

from itw.cluster.launcher import detect


def main():
    with Client(sys.argv[1]) as line:
        line.send(detect().rank)
        while request := line.recv_bytes():
            try:
                folder, function = cloudpickle.loads(request)
                os.chdir(folder)
                reply = cloudpickle.dumps((True, function()))
            except BaseException:
                reply = cloudpickle.dumps((False, traceback.format_exc()))
            line.send_bytes(reply)
            # DeepSpeed asks for full collections, which would search every imported module.
            gc.collect()
            gc.freeze()


if __name__ == "__main__":
    main()
