"""Python loads this in each process that a test starts.

Collecting garbage while torch is imported, and again at exit, is a third of a short launch.
"""

import atexit
import gc

gc.set_threshold(200_000)
atexit.register(gc.freeze)
