"""The raw Vulkan API. The loader is opened on first use, so importing the runtime needs no Vulkan."""

from __future__ import annotations

import ctypes
import functools
import importlib
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from .. import driver
from ..errors import DeviceError

# A cffi value: a Vulkan handle, or a pointer to a struct.
Handle: TypeAlias = Any


class OutOfMemoryError(DeviceError):
    """The device or the host had no room. Freeing something may help."""


class _Api:
    """`vk.vkName` is a raw function, `vk.NAME` the constant VK_NAME, and `vk.ffi` the binding's cffi instance."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        binding = _binding()
        if name in ("ffi", "NULL"):
            value = binding.ffi if name == "ffi" else binding.ffi.NULL
        else:
            value = getattr(binding.lib, name) if name.startswith("vk") else getattr(binding, "VK_" + name)
        setattr(self, name, value)
        return value


vk = _Api()


@functools.cache
def _binding() -> Any:
    try:
        driver.expose()
        return importlib.import_module("vulkan")
    except OSError as error:
        raise DeviceError(
            f"No Vulkan loader could be opened. Install your GPU's driver; without one, {driver.INSTALL_HINT}."
        ) from error


@functools.cache
def _header(name: str) -> dict[str, int]:
    empty = getattr(_binding(), name)()
    return {"sType": empty.sType} if hasattr(empty, "sType") else {}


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


def newer_struct(structure_type: int, *words: str) -> Any:
    """A struct of 32-bit fields that is newer than the binding's headers."""
    fields = [("sType", ctypes.c_uint32), ("pNext", ctypes.c_void_p), *((name, ctypes.c_uint32) for name in words)]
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
