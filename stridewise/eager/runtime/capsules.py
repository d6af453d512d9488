"""The insides of a DLPack capsule, for what NumPy and CuPy cannot be asked to put there."""

from __future__ import annotations

import ctypes

HOST_DEVICE = (1, 0)  # The protocol's type and index for the CPU.
UNVERSIONED, VERSIONED = b"dltensor", b"dltensor_versioned"
IS_COPIED = 2  # Among the flags.


class Header(ctypes.Structure):
    """The start of a `DLTensor`."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_index", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
    )


# A versioned capsule starts with a version, two pointers and 64 bits of flags.
FLAGS_OFFSET = 8 + 2 * ctypes.sizeof(ctypes.c_void_p)
HEADER_OFFSETS = {UNVERSIONED: 0, VERSIONED: FLAGS_OFFSET + 8}

is_named = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def header_of(capsule: object) -> Header:
    for name, offset in HEADER_OFFSETS.items():
        if is_named(capsule, name):
            return Header.from_address(_pointer_in(capsule, name) + offset)
    raise RuntimeError(
        f"expected an object with __dlpack__ or an unused DLPack capsule, not {capsule!r}; "
        "a capsule can be consumed only once"
    )


def flags_of(capsule: object) -> ctypes.c_uint64:
    """Only a versioned capsule has them."""
    return ctypes.c_uint64.from_address(_pointer_in(capsule, VERSIONED) + FLAGS_OFFSET)


def marked_as_copy(capsule: object) -> object:
    if is_named(capsule, VERSIONED):
        flags_of(capsule).value |= IS_COPIED
    return capsule
