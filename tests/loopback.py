"""Runs a command where it can reach nothing but itself: `python tests/loopback.py COMMAND...`.

Ray's defaults ask cloud metadata services and a public DNS address about the machine, even with usage reporting
off. So the tests and benchmarks start it only in here. No process outlives the command.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
LO_UP = ["sh", "-c", 'PATH="$PATH:/usr/sbin:/sbin" ip link set lo up && "$@"', "sh"]


def available():
    return bool(shutil.which("unshare")) and not subprocess.run([*UNSHARE, *LO_UP, "true"]).returncode


def run(command, **options):
    with tempfile.TemporaryDirectory() as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        env = os.environ | {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "PYTHONPATH": os.pathsep.join(
                [str(Path(__file__).parent), *filter(None, [os.getenv("PYTHONPATH")])]
            ),
        }
        env.pop("RAY_ADDRESS", None)
        return subprocess.run([*UNSHARE, *LO_UP, *command], env=env, **options)


if __name__ == "__main__":
    sys.exit(run(sys.argv[1:]).returncode)
