"""How many cores this process may use."""

import math
import os
from pathlib import Path

_QUOTA_FILE = Path("/sys/fs/cgroup/cpu.max")


def usable_cores() -> int:
    """A container sees all its host's cores, and is throttled if it uses more than its quota."""
    cores = len(os.sched_getaffinity(0))
    quota, period = _QUOTA_FILE.read_text().split() if _QUOTA_FILE.exists() else ("max", "")
    return cores if quota == "max" else min(cores, math.ceil(int(quota) / int(period)))


def usual_threads(instances: int) -> int:
    """Instances share their cores in pairs, so that a call on a quiet server gets them all."""
    return max(1, 2 * usable_cores() // max(2, instances))
