"""Compiling generated C, and calling it through ctypes.

PUMICE_VULKAN_INCLUDE names the folder of the Vulkan headers, on a machine without `pumice driver install`.
"""

import ctypes as c
import functools
import itertools
import os
import re
import subprocess
import time
from pathlib import Path

import numpy as np
import pumice as pu
from pumice.runtime import driver
from pumice.runtime.dtypes import ARRAY_DTYPES, from_numpy
from pumice.runtime.format.arguments import scalar_value
from pumice.runtime.format.program import Array
from pumice.runtime.vulkan.vk import vk

HERE = Path(__file__).parent
RUNTIME = pu.aot.runtime_directory()
VERSION_1 = HERE / "version_1.pmx"
FRAME_EXAMPLE = HERE.parents[1] / "examples" / "c" / "frame"
STRICT = ["-Wall", "-Wextra", "-Wpedantic", "-Werror"]
CC, CXX = os.environ.get("CC", "cc"), os.environ.get("CXX", "c++")
ARGUMENT, UNSUPPORTED, DEVICE, FORMAT, MEMORY = range(1, 6)
DTYPE_CODES = {dtype: code for code, dtype in enumerate(ARRAY_DTYPES.values(), 1)}


def vulkan_include():
    return Path(os.environ.get("PUMICE_VULKAN_INCLUDE") or driver.location() / "include").absolute()


def vulkan_loader():
    """The path of the loader that this process uses, once it has opened a device."""
    return re.search(r"/.*/libvulkan\.so.*", Path("/proc/self/maps").read_text())[0]


def run(*command, check=True, cwd=None, **environment):
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, cwd=cwd, env=os.environ | environment, timeout=600
    )
    assert not (check and done.returncode), done.stdout + done.stderr
    assert "Validation " not in done.stdout, done.stdout
    return done


def cc(*arguments, cwd=None):
    run(CC, "-std=c99", *STRICT, "-isystem", vulkan_include(), *arguments, cwd=cwd)


def assert_same_bits(got, expected):
    for a, b in zip(*(each if isinstance(each, tuple) else (each,) for each in (got, expected)), strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        assert a.tobytes() == b.tobytes(), f"{np.count_nonzero(a != b)} of {a.size} elements differ"


@functools.cache
def frozen():
    """The program that everything.py describes."""
    return pu.aot.read(VERSION_1).program


def structure(*fields):
    return type("Structure", (c.Structure,), {"_fields_": fields})


def pointers(*names):
    return [(name, c.c_void_p) for name in names]


ErrorHandler = c.CFUNCTYPE(None, c.c_void_p, c.c_int, c.c_char_p)
DeviceOptions = structure(
    ("name", c.c_char_p),
    ("cache_directory", c.c_char_p),
    *pointers("user", "allocate", "release"),
    ("on_error", ErrorHandler),
    *pointers("vulkan"),
)
Vulkan = structure(
    *pointers("get_instance_proc_addr", "instance"),
    ("api_version", c.c_uint32),
    *pointers("physical_device", "device", "device_info", "queue"),
    ("queue_family", c.c_uint32),
)
LoadOptions = structure(
    ("weights_path", c.c_char_p), ("weights", c.c_char_p), ("weights_nbytes", c.c_size_t), ("one_by_one", c.c_bool)
)
CArray = structure(
    ("dtype", c.c_int),
    ("rank", c.c_int),
    ("shape", c.c_int64 * 16),
    *pointers("host", "buffer"),
    ("offset", c.c_uint64),
)
CreateOptions = structure(
    ("size", c.c_size_t),
    ("load", LoadOptions),
    ("has_weights_descriptor", c.c_bool),
    ("weights_descriptor", c.c_int),
    ("weights_offset", c.c_uint64),
    ("target", c.c_char_p),
)
CView = structure(("size", c.c_size_t), ("array", CArray), ("strides", c.c_int64 * 16), *pointers("image"))


class CError(Exception):
    def __init__(self, status, message):
        super().__init__(message)
        self.status = status


def _word(address):
    return c.c_uint64.from_address(address).value


class Spy:
    """A vkGetInstanceProcAddr that notes some calls on their way to the driver."""

    Find = c.CFUNCTYPE(c.c_void_p, c.c_void_p, c.c_char_p)
    ShaderInfo = structure(
        ("type", c.c_int), *pointers("next"), ("flags", c.c_int), ("size", c.c_size_t), *pointers("code")
    )
    CacheInfo = ShaderInfo

    def __init__(self):
        self.shaders, self.cache_sizes, self.batches, self.recorded, self.submits, self._kept = [], [], [], [], [], []
        self.allocated, self.copied = [], []  # bytes
        self.delays = []  # The next submissions take this many seconds longer.
        self.event_is_in_time = None  # True or False overrides whether a poll finds the event set.
        self._watchers = {
            b"vkCreateShaderModule": (4, lambda _, info, *rest: self._note_shader(self.ShaderInfo.from_address(info))),
            b"vkCreatePipelineCache": (
                4,
                lambda _, info, *rest: self.cache_sizes.append(self.CacheInfo.from_address(info).size),
            ),
            b"vkCreateComputePipelines": (6, lambda _, cache, count, *rest: self.batches.append(count & 0xFFFFFFFF)),
            b"vkCreateDescriptorPool": (4, lambda *arguments: self.recorded.append(arguments)),
            b"vkAllocateMemory": (4, lambda _, info, *rest: self.allocated.append(_word(info + 16))),
            b"vkCmdCopyBuffer": (5, self._note_copy),
            b"vkQueueSubmit": (4, self._note_submit),
        }
        real = c.cast(c.CDLL(os.environ["PUMICE_VULKAN_LOADER"]).vkGetInstanceProcAddr, c.c_void_p).value
        self.vulkan = Vulkan(self._finder(real))

    def _note_shader(self, info):
        self.shaders.append(c.string_at(info.code, info.size))

    def _note_copy(self, commands, source, destination, count, regions):
        self.copied += [_word(regions + 24 * i + 16) for i in range(count & 0xFFFFFFFF)]

    def _note_submit(self, *arguments):
        self.submits.append(arguments)
        time.sleep(self.delays.pop(0) if self.delays else 0)

    def _event_status(self, real, arguments):
        while (status := real(*arguments)) == vk.EVENT_RESET and self.event_is_in_time:
            time.sleep(0)
        return vk.EVENT_RESET if self.event_is_in_time is False else status

    def _address(self, callback):
        self._kept.append(callback)
        return c.cast(callback, c.c_void_p).value

    def _finder(self, real):
        def find(handle, name):
            address = self.Find(real)(handle, name)
            if name == b"vkGetDeviceProcAddr":
                return self._finder(address)
            if name == b"vkGetEventStatus":
                kind = c.CFUNCTYPE(c.c_int, c.c_void_p, c.c_void_p)
                return self._address(kind(lambda *arguments: self._event_status(kind(address), arguments)))
            if name not in self._watchers:
                return address
            count, watch = self._watchers[name]
            kind = c.CFUNCTYPE(c.c_int, *[c.c_void_p] * count)
            return self._address(kind(lambda *arguments: watch(*arguments) or kind(address)(*arguments)))

        return self._address(self.Find(find))


def spied(open_c, **options):
    spy = Spy()
    return spy, open_c(vulkan=c.addressof(spy.vulkan), **options)


class Toolchain:
    """The runtime, compiled once, as objects and as a shared library."""

    def __init__(self, folder):
        self.folder, self._numbers, self._libraries = folder, itertools.count(), {}
        cc("-c", "-fPIC", *RUNTIME.glob("*.c"), RUNTIME / "verify" / "pumice_verify.c", cwd=folder)
        self.objects = sorted(folder.glob("*.o"))
        cc("-shared", *self.objects, "-ldl", "-o", folder / "libpumice.so")
        self.api = c.CDLL(str(folder / "libpumice.so"))
        self.api.pumice_error_message.restype = self.api.pumice_device_name.restype = c.c_char_p

    def check(self, status):
        if status:
            raise CError(status, self.api.pumice_error_message().decode())

    def library(self, program, edit=None, **options):
        """The program's shared library, and the path of its header."""
        key = program, edit, *options.items()
        if key not in self._libraries:
            folder = self.folder / str(next(self._numbers))
            header, source, *_ = pu.aot.write_c(program, folder, **options)
            for path in (header, source) if edit else ():
                path.write_bytes(edit(path.read_bytes()))
            cc("-shared", "-fPIC", source, self.folder / "libpumice.so", "-o", folder / "library.so")
            self._libraries[key] = c.CDLL(str(folder / "library.so")), header
        return self._libraries[key]


class CDevice:
    def __init__(self, toolchain, **options):
        self.toolchain, self.api, self.check = toolchain, toolchain.api, toolchain.check
        self.errors, self.handle, self._owned = [], c.c_void_p(), []
        self._handler = ErrorHandler(lambda _, status, message: self.errors.append((status, message.decode())))
        self.check(
            self.api.pumice_device_create(
                c.byref(DeviceOptions(on_error=self._handler, **options)), c.byref(self.handle)
            )
        )
        self.name = self.api.pumice_device_name(self.handle).decode()

    def own(self, destroy, handle):
        self._owned.append((destroy, handle))
        return handle

    def close(self):
        self.api.pumice_device_destroy(self.handle)  # first, which is allowed
        for destroy, handle in self._owned:
            destroy(handle)

    def load(self, program, load_options=None, **options):
        handle = CHandle(self, program, options).create(load_options)
        return handle if isinstance(program, pu.ModuleProgram) else CProgram(handle, program)

    def buffer(self, content):
        handle = self.own(self.api.pumice_buffer_destroy, c.c_void_p())
        self.check(self.api.pumice_buffer_create(self.handle, c.c_uint64(content.nbytes), c.byref(handle)))
        self.write(handle, content)
        return handle

    def write(self, buffer, content):
        self.check(self.api.pumice_buffer_write(buffer, c.c_uint64(0), content.tobytes(), c.c_size_t(content.nbytes)))

    def read(self, buffer, like):
        result = np.empty_like(like)
        self.check(
            self.api.pumice_buffer_read(buffer, c.c_uint64(0), c.c_void_p(result.ctypes.data), c.c_size_t(like.nbytes))
        )
        return result


def described(array, buffer=None, offset=0):
    """A pumice_array for a NumPy array, or for one like it in a buffer."""
    assert array.flags.c_contiguous
    code, shape = DTYPE_CODES[from_numpy(array.dtype)], array.shape
    return CArray(code, array.ndim, shape, None if buffer else array.ctypes.data, buffer, offset)


def viewed(view, whole=None, buffer=None):
    """A pumice_view for a NumPy view, or for the same part of a buffer that holds a copy of `whole`."""
    place = (None, buffer, view.ctypes.data - whole.ctypes.data) if buffer else (view.ctypes.data, None, 0)
    array = CArray(DTYPE_CODES[from_numpy(view.dtype)], view.ndim, view.shape, *place)
    return CView(c.sizeof(CView), array, tuple(stride // view.itemsize for stride in view.strides))


class CHandle:
    """A NAME_handle, with the functions that belong to no entry. Indexing it gives an entry."""

    def __init__(self, device, program, options):
        self.device, self.program, self._options = device, program, options
        self._library, self.header = device.toolchain.library(program, **options)
        self.handle = device.own(self.function("destroy"), c.c_void_p())

    def function(self, name):
        return getattr(self._library, f"{self.header.stem}_{name}")

    def call(self, name, *arguments):
        self.device.check(self.function(name)(self.handle, *arguments))

    def create(self, options):
        options = options or LoadOptions(os.fsencode(self.header.with_suffix(".weights")))
        create = self.function("create_with" if isinstance(options, CreateOptions) else "create")
        self.device.check(create(self.device.handle, c.byref(options), c.byref(self.handle)))
        return self

    def instance(self):
        other = CHandle(self.device, self.program, self._options)
        self.call("create_instance", c.byref(other.handle))
        return other

    def destroy(self):
        self.function("destroy")(self.handle)
        self.handle.value = None

    @property
    def target(self):
        self.function("target").restype = c.c_char_p
        return self.function("target")(self.handle).decode()

    def read(self, name):
        layout = CArray()
        self.call("state_shape", name.encode(), c.byref(layout))
        result = np.ones(layout.shape[: layout.rank], list(DTYPE_CODES)[layout.dtype - 1].numpy)
        self.call("state_read", name.encode(), c.byref(described(result)))
        return result

    def write(self, name, array):
        self.call("state_write", name.encode(), _c_argument(array, None))

    def __getitem__(self, entry):
        return CProgram(self, self.program[entry], f"{entry}_")


class CProgram:
    """Called like an Executable, but by position alone. It doesn't return the states that it writes."""

    def __init__(self, owner, program, prefix=""):
        self.owner, self.program, self.header, self._prefix = owner, program, owner.header, prefix

    def call(self, name, *arguments, before=()):
        """Calls NAME_run or another of an entry's functions, with all its arguments."""
        converted = map(_c_argument, arguments, itertools.chain(self.program.inputs, itertools.repeat(None)))
        self.owner.call(self._prefix + name, *before, *converted)

    def __call__(self, *arguments):
        arrays = {p.buffer: given for p, given in zip(self.program.inputs, arguments) if isinstance(p, Array)}
        outputs = [output for output in self.program.outputs if self.program.buffers[output.buffer].kind != "state"]
        fresh = {output: CArray() for output in outputs if output.buffer not in arrays}
        self.call("shapes", *arguments, *fresh.values())
        for output, layout in fresh.items():
            assert layout.dtype == DTYPE_CODES[output.dtype]
            arrays[output.buffer] = np.ones(layout.shape[: layout.rank], output.dtype.numpy)
        self.call("run", *arguments, *(arrays[output.buffer] for output in fresh))
        returned = self.program.outputs[: len(self.program.outputs) - self.program.hidden_outputs]
        results = tuple(arrays[output.buffer] for output in returned if output in outputs)
        return results if self.program.returns_tuple or not results else results[0]


def _c_argument(value, declared):
    if value is None or isinstance(value, np.ndarray | c.Structure):
        return value if value is None else c.byref(described(value) if isinstance(value, np.ndarray) else value)
    dtype = declared.dtype if declared else pu.i64
    if dtype.is_float and dtype.bits == 16:
        return c.c_uint16(scalar_value(declared, value))
    return np.ctypeslib.as_ctypes_type(dtype.numpy)(value)
