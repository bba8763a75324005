"""A pool of worker processes that can always be stopped, and that never outlives its parent.

The standard ProcessPoolExecutor promises neither. Its workers share one queue and its locks, so a worker that is
interrupted or killed at the wrong moment blocks the others, and they wait on that queue for ever if the parent is
killed. Here each worker has pipes of its own, so it is safe to kill at any time.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future
from functools import partial
from queue import SimpleQueue
from typing import IO, Any, NoReturn, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")

# Windows has no fork, and on macOS the system's libraries don't survive one.
CAN_FORK = sys.platform == "linux"
_PARENT_CHECK_SECONDS = 0.1
_context: Any = None  # This is set only in a worker.


def worker_context() -> Any:
    """In a worker, the `context` that its pool was given."""
    return _context


class WorkerPool(Executor):
    """Runs picklable calls in `count` processes. Shutting it down kills them, and abandons unfinished calls.

    `context` is data that all the calls share, which they get from `worker_context`. Where workers can't be forked, it
    must be picklable too.
    """

    def __init__(self, count: int, context: object = None) -> None:
        self._calls: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        self._workers: list[_Worker] = []
        self._context = context
        self._setup = None if CAN_FORK else partial(_load_context, pickle.dumps(context))
        self.grow(count)

    def grow(self, count: int) -> None:
        """Starts more workers. Each takes calls at once, since forking the next can take as long as a call does."""
        try:
            for _ in range(count):
                with _interrupts_deferred():
                    self._workers.append(worker := _ForkedWorker(self._context) if CAN_FORK else _SpawnedWorker())
                    threading.Thread(target=self._feed, args=(worker, self._setup), daemon=True).start()
        except BaseException:
            self.shutdown()
            raise

    def submit(self, fn: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> Future[R]:
        future: Future[R] = Future()
        self._calls.put((future, partial(fn, *args, **kwargs)))
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        with _interrupts_deferred():
            workers, self._workers = self._workers, []
            for worker in workers:
                worker.kill()
                self._calls.put(None)
            for worker in workers:
                worker.wait()

    def _feed(self, worker: _Worker, setup: Callable[[], None] | None) -> None:
        """Runs on a thread of the parent, and keeps one worker busy."""
        with contextlib.suppress(OSError), worker.requests, worker.replies:
            while entry := self._calls.get():
                future, call = entry
                if future.set_running_or_notify_cancel():
                    try:
                        if setup:
                            _exchange(worker, setup)
                            setup = None
                        future.set_result(_exchange(worker, call))
                    except Exception as error:  # Whoever waits for the future gets it.
                        future.set_exception(error)


def _exchange(worker: _Worker, call: Callable[[], Any]) -> Any:
    try:
        _send(worker.requests, pickle.dumps(call))
        reply = _receive(worker.replies)
    except (OSError, EOFError) as error:
        raise BrokenExecutor("A worker process ended early, perhaps killed for lack of memory.") from error
    result, failure = pickle.loads(reply)
    if failure is not None:
        raise failure
    return result


def _send(pipe: IO[bytes], message: bytes) -> None:
    pipe.write(len(message).to_bytes(8, "little") + message)
    pipe.flush()


def _receive(pipe: IO[bytes]) -> bytes:
    length = int.from_bytes(pipe.read(8), "little")
    message = pipe.read(length)
    if not message or len(message) < length:
        raise EOFError("The other process closed the pipe.")
    return message


class _ForkedWorker:
    """It starts within tens of milliseconds and inherits the context, which therefore need not be picklable."""

    def __init__(self, context: object) -> None:
        parent = os.getpid()
        (their_requests, self.requests), (self.replies, their_replies) = _pipe(), _pipe()
        with their_requests, their_replies, warnings.catch_warnings():
            # Python warns of forking beside threads. Workers use nothing that a driver's or PyTorch's threads lock.
            warnings.simplefilter("ignore", DeprecationWarning)
            self._pid = os.fork()
            if self._pid == 0:
                _serve(their_requests, their_replies, parent, context)

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(self._pid, signal.SIGKILL)

    def wait(self) -> None:
        with contextlib.suppress(ChildProcessError):  # The application may ignore SIGCHLD.
            os.waitpid(self._pid, 0)


class _SpawnedWorker:
    """A fresh interpreter. Unlike multiprocessing's, it doesn't run the user's script again, so that needs no guard."""

    def __init__(self) -> None:
        code = f"import sys; sys.path[:] = sys.argv[2:]; import {__name__} as pool; pool._serve_standard_streams()"
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", code, str(os.getpid()), *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            # These keep Ctrl-C from reaching it while it starts.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        assert self._process.stdin and self._process.stdout
        self.requests, self.replies = self._process.stdin, self._process.stdout

    def kill(self) -> None:
        self._process.kill()

    def wait(self) -> None:
        self._process.wait()


_Worker = _ForkedWorker | _SpawnedWorker


def _serve_standard_streams() -> NoReturn:
    replies = open(os.dup(1), "wb")  # noqa: SIM115
    os.dup2(2, 1)  # Whatever the worker prints must not land among its replies.
    _serve(sys.stdin.buffer, replies, int(sys.argv[1]), None)


def _load_context(pickled: bytes) -> None:
    global _context
    _context = pickle.loads(pickled)


def _pipe() -> tuple[IO[bytes], IO[bytes]]:
    reading, writing = os.pipe()
    return open(reading, "rb"), open(writing, "wb")


def _serve(requests: IO[bytes], replies: IO[bytes], parent: int, context: object) -> NoReturn:
    """The life of a worker. It never returns, since a forked one would go on to run its parent's program."""
    global _context
    try:
        _context = context
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the parent too, which then kills its workers.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if os.name == "posix":  # On Windows a worker ends after its current call, when it finds its pipes closed.
            threading.Thread(target=_exit_with_parent, args=(parent,), daemon=True).start()
        while True:
            request = _receive(requests)
            try:
                reply = pickle.dumps((pickle.loads(request)(), None))
            except Exception as error:  # The parent raises it.
                error.add_note(f"It was raised in a worker process:\n{traceback.format_exc()}")
                reply = pickle.dumps((None, error))
            _send(replies, reply)
    except (EOFError, BrokenPipeError):  # The parent is gone.
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _exit_with_parent(parent: int) -> NoReturn:
    while os.getppid() == parent:
        time.sleep(_PARENT_CHECK_SECONDS)
    os._exit(1)


@contextlib.contextmanager
def _interrupts_deferred() -> Iterator[None]:
    """Delays Ctrl-C to the end of the block.

    Otherwise it could strike between starting a process and noting its id, or inside one of Python's fork handlers,
    which discard exceptions.
    """
    previous = signal.getsignal(signal.SIGINT)
    if previous is None or threading.current_thread() is not threading.main_thread():
        yield
        return
    received: list[int] = []
    signal.signal(signal.SIGINT, lambda number, _: received.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
        if received:
            signal.raise_signal(signal.SIGINT)
