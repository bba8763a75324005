"""The raw Vulkan API. The loader is opened on first use, so importing the runtime needs no Vulkan."""

from __future__ import annotations

import ctypes
import functools
import importlib.util
from collections.abc import Callable, Iterable, Sequence
from importlib.machinery import PathFinder
from typing import Any, TypeAlias

from ..errors import DeviceError
from .loader import open_loader

# A cffi value: a Vulkan handle, or a pointer to a struct.
Handle: TypeAlias = Any


class OutOfMemoryError(DeviceError):
    """The device or the host had no room. Freeing something may help."""


class _Api:
    """`vk.vkName` is a raw function, `vk.NAME` the constant VK_NAME, and `vk.ffi` the cffi instance that knows both."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in ("ffi", "NULL"):
            value = _ffi() if name == "ffi" else _ffi().NULL
        else:
            value = getattr(_library(), name if name.startswith("vk") else f"VK_{name}")
        setattr(self, name, value)
        return value


vk = _Api()


@functools.cache
def _ffi() -> Any:
    """Returns the C declarations that the `vulkan` package ships.

    The package itself is not imported, because that opens a loader by a few fixed names, and fails if none fits.
    """
    package = importlib.util.find_spec("vulkan")
    if package is None or package.origin is None:
        raise DeviceError("The Python package `vulkan` is missing. Install it with `pip install vulkan`.")
    spec = PathFinder.find_spec("_vulkancache", package.submodule_search_locations)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.ffi


@functools.cache
def _library() -> Any:
    return open_loader(vk.ffi.dlopen)


@functools.cache
def _structure_types() -> dict[str, int]:
    """Maps the name of each struct that has an sType, in lower case, to that sType."""
    enumerators = vk.ffi.typeof("VkStructureType").relements
    return {name.replace("STRUCTURE_TYPE", "").replace("_", "").lower(): value for name, value in enumerators.items()}


@functools.cache
def _header(name: str) -> dict[str, int]:
    structure_type = _structure_types().get(name.lower())
    return {} if structure_type is None else {"sType": structure_type}


def struct(name: str, /, **fields: Any) -> Handle:
    """A pointer to a new struct, with its sType set. It keeps alive whatever its fields point to."""
    return vk.ffi.gc(vk.ffi.new(name + "*", _header(name) | fields), lambda _: fields)


def array(element: str, items: Iterable[Any]) -> Handle:
    """A C array, which keeps its items alive."""
    held = list(items)
    return vk.ffi.gc(vk.ffi.new(element + "[]", held), lambda _: held)


def strings(texts: Iterable[str]) -> Handle:
    return array("char*", (vk.ffi.new("char[]", text.encode()) for text in texts))


def text(characters: Handle) -> str:
    return str(vk.ffi.string(characters).decode(errors="replace"))


def flag_struct(structure_type: int, flags: Sequence[str]) -> Any:
    """A struct of features that starts with these flags. It has room for more, which the driver may fill."""
    fields: list[tuple[str, Any]] = [("sType", ctypes.c_uint32), ("pNext", ctypes.c_void_p)]
    fields += [*((name, ctypes.c_uint32) for name in flags), ("unused", ctypes.c_uint32 * 16)]
    return type("Struct", (ctypes.Structure,), {"_fields_": fields})(structure_type)


def chain(head: Handle, extensions: Iterable[Any]) -> Handle:
    """Links structs after `head` by pNext. The caller keeps them alive."""
    last = head
    for extension in extensions:
        address = ctypes.addressof(extension) if isinstance(extension, ctypes.Structure) else extension
        last.pNext = link = vk.ffi.cast("VkBaseOutStructure*", address)
        last = link
    last.pNext = vk.NULL
    return head


def listed(element: str, function: Callable[..., int | None], *arguments: Any) -> list[Handle]:
    """Calls a function that reports a count and then fills an array."""
    count = vk.ffi.new("uint32_t*")
    check(function(*arguments, count, vk.NULL) or 0, f"list {element}")
    is_struct = vk.ffi.typeof(element).kind == "struct"
    items = vk.ffi.new(element + "[]", [_header(element)] * count[0] if is_struct else count[0])
    check(function(*arguments, count, items) or 0, f"list {element}")
    return [vk.ffi.new(element + "*", items[i]) if is_struct else items[i] for i in range(count[0])]


def instance_function(instance: Handle, name: str) -> Any:
    """An extension's function, which the loader doesn't export."""
    return vk.ffi.cast("PFN_" + name, vk.vkGetInstanceProcAddr(instance, name.encode()))


def check(result: int, action: str) -> None:
    """Raises if a VkResult is an error. `action` completes "Could not ..."."""
    if result >= 0:
        return
    if result in (vk.ERROR_OUT_OF_HOST_MEMORY, vk.ERROR_OUT_OF_DEVICE_MEMORY):
        place = "host" if result == vk.ERROR_OUT_OF_HOST_MEMORY else "device"
        raise OutOfMemoryError(f"Could not {action}: out of {place} memory. Free some arrays, or use smaller sizes.")
    if result == vk.ERROR_DEVICE_LOST:
        raise DeviceError(
            f"Could not {action}: the device was lost, as after a driver reset or a kernel that ran too long. "
            "Open a new Device and load the program again."
        )
    name = vk.ffi.string(vk.ffi.cast("VkResult", result))
    raise DeviceError(f"Could not {action}: the driver returned {name}. PUMICE_VALIDATE=1 may show why.")
