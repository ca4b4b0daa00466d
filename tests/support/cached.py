"""The models that `tests/engines/setup` builds, and what their live tests share."""

import json
import os
import subprocess
import sys
from pathlib import Path


def built(engine, name):
    return Path(os.environ["THINKCAP_TEST_CACHE"], engine, name)


def thinkcap_run(model, *flags):
    command = [sys.executable, "-m", "thinkcap", "run", "Why is the sky blue?", "--model", model, "--json", *flags]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
