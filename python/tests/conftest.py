import os
import subprocess
import sys

import pytest

# Before JAX starts.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=4"


@pytest.fixture(scope="session")
def command():
    def run(*words, status=0):
        done = subprocess.run(
            [sys.executable, "-m", "shardwright", *map(str, words)], check=False, capture_output=True, text=True
        )
        assert done.returncode == status, done.stderr
        return done.stdout if status == 0 else done.stderr

    return run
