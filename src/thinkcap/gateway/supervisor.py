"""Opens the port, and runs one worker or several on it."""

import multiprocessing
import os
import signal
import socket
import sys
import tempfile
from contextlib import suppress
from multiprocessing.connection import wait

from thinkcap.core import ThinkcapError
from thinkcap.gateway.errors import with_flags
from thinkcap.gateway.metrics import SHARED_FOLDER_VARIABLE
from thinkcap.gateway.worker import Settings, work


def serve(settings: Settings, host: str, port: int, workers: int) -> int:
    """Returns the exit status."""
    _allow_many_connections()
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise ThinkcapError(
            f"cannot listen on {host}:{port}: {error.strerror}; choose another --host or --port"
        ) from None
    with listener:
        if workers == 1:
            work(settings, listener)
            return 0
        with tempfile.TemporaryDirectory(prefix="thinkcap-metrics-") as folder:
            os.environ[SHARED_FOLDER_VARIABLE] = folder
            return _supervise(settings, listener, workers)


def _supervise(settings: Settings, listener: socket.socket, workers: int) -> int:
    """If one worker ends, all do: whatever restarts the gateway then sees the fault."""
    spawn = multiprocessing.get_context("spawn")
    processes = [spawn.Process(target=_work_quietly, args=(settings, listener)) for _ in range(workers)]
    for process in processes:
        process.start()
    listener.close()

    def stop(*_: object) -> None:
        for process in processes:
            process.terminate()

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, stop)
    wait([process.sentinel for process in processes])
    stop()
    for process in processes:
        process.join()
    return int(any(process.exitcode not in (0, -signal.SIGTERM) for process in processes))


def _work_quietly(settings: Settings, listener: socket.socket) -> None:
    try:
        with suppress(KeyboardInterrupt):
            work(settings, listener)
    except ThinkcapError as error:
        sys.exit(f"thinkcap: {with_flags(error)}")


def _allow_many_connections() -> None:
    """Each stream holds two sockets, and the usual soft limit is 1,024."""
    with suppress(ImportError, OSError, ValueError):
        import resource

        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
