"""Runs the command in its arguments, then prints its CPU seconds and its peak resident memory in KiB.

A child's peak memory starts at its parent's, so this small process is the parent of every measured one.
"""

import resource
import subprocess
import sys

if __name__ == "__main__":
    exit_status = subprocess.call(sys.argv[1:])
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss)
    sys.exit(exit_status)
