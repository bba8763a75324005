"""One GPU's compiler, in a process of its own so that a crash is a result like any other."""

import inspect
import json
import multiprocessing
import signal
import subprocess
import tempfile
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from pumice.runtime import cache
from pumice.runtime.vulkan import pipelines

from . import mesa
from .gpus import GPUS, python_on

LIMIT_SECONDS = 60
_EMULATION_SLOWDOWN = 10


@dataclass(frozen=True)
class Compilation:
    """What a driver made of one kernel."""

    seconds: float = 0  # This is processor time, and it includes the validation layer's.
    statistics: dict[str, float] = field(default_factory=dict)
    failure: str | None = None
    messages: list[str] = field(default_factory=list)  # These are from the validation layer.

    @property
    def spills(self):
        """AMD's driver counts registers, and the others count stores. Adreno's also counts those to private arrays."""
        return self._figure("Spilled VGPRs", "Spills", "STP Count") or 0

    @property
    def scratch_bytes(self):
        return self._figure("Scratch size", "Scratch Memory Size", "Scratch") or 0

    @property
    def registers(self):
        return self._figure("VGPRs", "Max live registers", "Registers used", "GPRs")

    @property
    def instructions(self):
        return self._figure("Instructions", "Instruction Count")

    @property
    def cycles(self):
        return self._figure("Inverse Throughput", "Cycles")

    def _figure(self, *names):
        """Each driver has its own name for a figure."""
        return next((self.statistics[name] for name in names if name in self.statistics), None)


class Compiler:
    """Compiles each distinct kernel once, under the validation layer, and keeps the result in Pumice's cache."""

    def __init__(self, name):
        self.name, self.gpu = name, GPUS[name]
        self._limit_seconds = LIMIT_SECONDS * (_EMULATION_SLOWDOWN if self.gpu.is_emulated else 1)
        self._scratch = tempfile.TemporaryDirectory(prefix="pumice-driver-")
        self._command, self._environment = python_on(self.gpu, self._scratch.name)
        self._log = Path(self._scratch.name, "output.txt")
        self._start()
        # A result also depends on how the device was opened, and on how the runtime asks for a pipeline.
        opening = repr([sorted(self.target.features), sorted(self.quirks)])
        self._setting = cache.key(name, mesa.version(self.gpu.architecture), opening, inspect.getsource(pipelines))

    def compile(self, kernel):
        key = cache.key(self._setting, repr(replace(kernel, name="", spirv=b"", features=frozenset())), kernel.spirv)
        if saved := cache.read("drivers", key):
            return Compilation(**json.loads(saved))
        if self._process.returncode is not None:
            self._start()
        try:
            self._connection.send(kernel)
            result = Compilation(**self._connection.recv())
        except (EOFError, ConnectionError):
            result = Compilation(failure=self._describe_exit())
        if not result.failure:  # A crash may have come from outside, as for lack of memory, so it is tried again.
            cache.write("drivers", key, json.dumps(asdict(result)).encode())
        return result

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._process.kill()
        self._process.wait()
        self._connection.close()
        self._scratch.cleanup()

    def _start(self):
        self._connection, theirs = multiprocessing.Pipe()
        self._opening_output = 0
        with theirs, self._log.open("w") as log:
            self._process = subprocess.Popen(
                [*self._command, Path(__file__).with_name("worker.py"), str(theirs.fileno()), str(self._limit_seconds)],
                env=self._environment | {"PUMICE_VALIDATE": "1"},
                pass_fds=[theirs.fileno()],
                stdout=log,
                stderr=log,
            )
        try:
            self.target, self.quirks, messages = self._connection.recv()
        except EOFError:
            raise RuntimeError(f"{self.name} could not be opened:\n{self._describe_exit()}") from None
        assert not messages, f"Opening {self.name} drew validation messages: {messages}"
        self._opening_output = self._log.stat().st_size  # The shims list the requests that they don't know.

    def _describe_exit(self):
        status = self._process.wait()
        self._connection.close()
        if status == -signal.SIGPROF:
            return f"the driver did not finish in {self._limit_seconds} s"
        how = f"the driver crashed ({signal.strsignal(-status)})" if status < 0 else f"exit status {status}"
        output = self._log.read_bytes()[self._opening_output :].decode(errors="replace").strip()
        return f"{how}: {output[-1000:]}" if output else how
