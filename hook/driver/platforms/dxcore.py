"""Asking libdxcore where Windows keeps each adapter's driver. The layouts are d3dkmthk.h's."""

import ctypes
from typing import Any

_WITH_COMPUTE_ONLY = 1
_DRIVER_VERSION, _REGISTRY = 13, 48
_DRIVER_STORE_PATH = 2
_FIRST_WDDM_WITH_COMPUTE = 2700
_MAX_PATH = 260


class _Adapter(ctypes.Structure):
    _fields_ = (("handle", ctypes.c_uint), ("luid", ctypes.c_uint * 2), ("rest", ctypes.c_uint * 2))


class _Adapters2(ctypes.Structure):
    _fields_ = (("count", ctypes.c_uint), ("adapters", ctypes.POINTER(_Adapter)))


class _Adapters3(ctypes.Structure):
    _fields_ = (("filter", ctypes.c_ulonglong), *_Adapters2._fields_)


class _Query(ctypes.Structure):
    _fields_ = (
        ("handle", ctypes.c_uint),
        ("kind", ctypes.c_uint),
        ("data", ctypes.c_void_p),
        ("size", ctypes.c_uint),
    )


class _Registry(ctypes.Structure):
    _fields_ = (
        ("kind", ctypes.c_uint),
        ("flags", ctypes.c_uint),
        ("name", ctypes.c_wchar * _MAX_PATH),
        ("value_type", ctypes.c_uint),
        ("physical_index", ctypes.c_uint),
        ("output_size", ctypes.c_uint),
        ("status", ctypes.c_uint),
        # A longer value runs on past the end.
        ("output", ctypes.c_ulonglong),
    )


def driver_stores(library_path: str) -> dict[str, str]:
    """By each adapter's LUID. Call it in a child: the library waits for Windows."""
    library = ctypes.CDLL(library_path)
    return {bytes(one.luid).hex(): _store_of(library, one.handle) for one in _adapters(library)}


def _adapters(library: ctypes.CDLL) -> list[_Adapter]:
    listing: Any
    for name, listing in (
        ("D3DKMTEnumAdapters3", _Adapters3(_WITH_COMPUTE_ONLY)),
        ("D3DKMTEnumAdapters2", _Adapters2()),
    ):
        enumerate_adapters = getattr(library, name, None)
        if not enumerate_adapters or enumerate_adapters(ctypes.byref(listing)):
            continue
        listing.adapters = (_Adapter * listing.count)()
        if not enumerate_adapters(ctypes.byref(listing)):
            return [_Adapter.from_buffer_copy(one) for one in listing.adapters[: listing.count]]
    raise OSError("it lists no adapters")


def _store_of(library: ctypes.CDLL, handle: int) -> str:
    def ask(kind: int, data: Any, size: int) -> bool:
        query = _Query(handle, kind, ctypes.addressof(data), size)
        return not library.D3DKMTQueryAdapterInfo(ctypes.byref(query))

    wddm, sizing = ctypes.c_uint(), _Registry(_DRIVER_STORE_PATH)
    if not ask(_DRIVER_VERSION, wddm, ctypes.sizeof(wddm)) or wddm.value < _FIRST_WDDM_WITH_COMPUTE:
        return ""
    character = ctypes.sizeof(ctypes.c_wchar)
    if (
        not ask(_REGISTRY, sizing, ctypes.sizeof(sizing))
        or sizing.output_size > _MAX_PATH * character
    ):
        return ""
    size = ctypes.sizeof(_Registry) + sizing.output_size
    buffer = ctypes.create_string_buffer(size + character)
    value = _Registry.from_buffer(buffer)
    value.kind, value.output_size = _DRIVER_STORE_PATH, sizing.output_size
    if not ask(_REGISTRY, buffer, size):
        return ""
    return ctypes.wstring_at(ctypes.addressof(buffer) + _Registry.output.offset).rstrip("/")
