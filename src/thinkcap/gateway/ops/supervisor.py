"""Opens the port, and keeps one worker or several running on it."""

import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from threading import Lock, Thread

from prometheus_client.multiprocess import mark_process_dead

from thinkcap.core import ThinkcapError
from thinkcap.gateway.ops.logs import log, log_as_json
from thinkcap.gateway.ops.metrics import SHARED_FOLDER_VARIABLE
from thinkcap.gateway.ops.reloads import reloads, warn_of_open_routes
from thinkcap.gateway.ops.shared_slots import SlotServer
from thinkcap.gateway.ops.worker import Ports, work
from thinkcap.gateway.policy.settings import Settings

_CANNOT_START = 3  # A worker's exit status when the operator must mend something.
_RESTART_SECONDS = 0.5


def serve(settings: Settings, host: str, port: int, workers: int) -> int:
    """Returns the exit status."""
    _allow_many_connections()
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise ThinkcapError(
            f"cannot listen on {host}:{port}: {error.strerror}; choose another --host or --port"
        ) from None
    with listener, ExitStack() as stack:
        log_as_json()
        warn_of_open_routes(settings)
        if workers == 1:
            work(settings, Ports(listener), reloads(settings))
            return 0
        os.environ[SHARED_FOLDER_VARIABLE] = stack.enter_context(
            tempfile.TemporaryDirectory(prefix="thinkcap-metrics-")
        )
        own = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(workers)]
        slots, numbers = SlotServer.start(settings.sources), {each: each.getsockname()[1] for each in own}
        ports = [Ports(listener, mine, [numbers[each] for each in own if each is not mine], slots) for mine in own]
        return _Supervisor(settings, ports).run()


class _Supervisor:
    def __init__(self, settings: Settings, ports: list[Ports]) -> None:
        self._settings, self._ports = settings, ports
        self._workers: dict[BaseProcess, tuple[Ports, bool]] = {}  # With whether it is a replacement.
        self._pipes: dict[BaseProcess, Connection] = {}  # For new settings.
        self._lock = Lock()  # So that a worker which starts during a reload does not miss it.

    def run(self) -> int:
        """A worker that dies is replaced. If the first ones cannot start, neither can the gateway."""
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        Thread(target=self._hand_out, args=[reloads(self._settings)], daemon=True).start()
        try:
            for ports in self._ports:
                self._start(ports, joins_late=False)
            while self._replace_the_dead():
                pass
            return 1
        except KeyboardInterrupt:
            return 0
        finally:
            self._stop()

    def _start(self, ports: Ports, joins_late: bool) -> None:
        spawn = multiprocessing.get_context("spawn")
        theirs, ours = spawn.Pipe(duplex=False)
        with theirs, self._lock:
            process = spawn.Process(target=_work_supervised, args=(self._settings, ports, theirs, joins_late))
            process.start()
            self._pipes[process] = ours
        self._workers[process] = ports, joins_late

    def _hand_out(self, snapshots: Iterator[Settings]) -> None:
        """The file is read once, here. So all workers agree, and one that starts later gets the last good settings."""
        for settings in snapshots:
            with self._lock:
                self._settings = settings
                for pipe in self._pipes.values():
                    with suppress(OSError):  # That worker has died.
                        pipe.send(settings)

    def _replace_the_dead(self) -> bool:
        ended = wait([process.sentinel for process in self._workers])
        time.sleep(_RESTART_SECONDS)  # A worker that dies at once must not be started in a tight loop.
        for process in [each for each in self._workers if each.sentinel in ended]:
            process.join()
            ports, joined_late = self._workers.pop(process)
            with self._lock:
                self._pipes.pop(process).close()
            if process.exitcode == _CANNOT_START and not joined_late:
                return False
            log.error("worker %d ended with status %d; starting another", process.pid, process.exitcode)
            mark_process_dead(process.pid)  # type: ignore[no-untyped-call]
            self._start(ports, joins_late=True)
        return True

    def _stop(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, signal.SIG_IGN)
        self._ports[0].shared.close()  # Or new clients would queue for workers that no longer accept them.
        for process in self._workers:
            process.terminate()
        for process in self._workers:
            process.join()


def _work_supervised(settings: Settings, ports: Ports, pipe: Connection, joins_late: bool) -> None:
    if hasattr(signal, "SIGHUP"):
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # It is for the supervisor, though it may be sent to the group.
    try:
        with suppress(KeyboardInterrupt):
            work(settings, ports, _from_the_supervisor(pipe), joins_late)
    except ThinkcapError as error:
        log.error("cannot start: %s", error.with_flags())
        sys.exit(_CANNOT_START)


def _from_the_supervisor(pipe: Connection) -> Iterator[Settings]:
    with suppress(EOFError, OSError):
        while True:
            yield pipe.recv()
    log.error("the supervisor is gone")
    os.kill(os.getpid(), signal.SIGTERM)


def _allow_many_connections() -> None:
    """Each stream holds two sockets, and the usual soft limit is 1,024."""
    with suppress(ImportError, OSError, ValueError):
        import resource

        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
