"""Settings for a process that is ours alone. The Python API leaves its caller's process be."""

import atexit
import ctypes
import gc
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def tune_process() -> None:
    # Importing torch and scipy makes a million lasting objects. The collector would walk them
    # again and again at the start, and once more at the exit.
    gc.set_threshold(30_000)
    atexit.register(gc.freeze)
    if platform.libc_ver()[0] == "glibc":
        # Otherwise each step hands its buffers back to the kernel, and faults them in anew.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        mallopt(_M_TRIM_THRESHOLD, 256 * 2**20)
