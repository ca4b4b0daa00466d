"""What keeps a result from depending on the machine's load, or on chance."""

import logging
import os

import pytest
from hypothesis import settings

# Set before torch loads. Its threads spin while they wait for each other, so on a busy machine one is far quicker.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Triton's interpreter runs the kernels on a CPU. With TRITON_INTERPRET=0, their tests and plain torch's use a GPU.
os.environ.setdefault("TRITON_INTERPRET", "1")

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _log_level_is_the_default():
    """`thinkcap serve` raises it for the whole process, and some tests run that command in this one."""
    logging.getLogger("thinkcap").setLevel(logging.NOTSET)
