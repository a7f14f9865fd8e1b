"""Loads a library beside another copy of itself. A standalone script is given this file's text, so it stands alone."""

import ctypes
import os
import struct


def load_library(path: str) -> ctypes.CDLL:
    """Load a library so that it calls its own functions, and the same allocator as the rest of the process.

    Without RTLD_DEEPBIND, its calls to its own functions would reach the copy that torch has loaded. With that flag
    alone, it would pass over a preloaded allocator such as jemalloc, and crash when it gave libc's `free` what
    `realpath` had taken from jemalloc. The flag searches the dependencies of the file that is opened, in their order.
    So we open an empty file that depends first on the library, and then on everything that overrides libc.
    """
    path = os.path.abspath(path)
    # The descriptor stays open, since the loader would take a later file with the same number for this one.
    descriptor = os.memfd_create("dependencies")
    os.write(descriptor, _empty_library([os.fsencode(path), *_loaded_before_libc()]))
    ctypes.CDLL(f"/proc/self/fd/{descriptor}", os.RTLD_LOCAL | os.RTLD_DEEPBIND)
    return ctypes.CDLL(path, os.RTLD_NOLOAD)


class _LinkMap(ctypes.Structure):
    """An entry in the loader's list of loaded files. The handle that `dlopen` returns points to one."""

    _fields_ = (
        ("address", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("dynamic_section", ctypes.c_void_p),
        ("next", ctypes.c_void_p),
    )


def _loaded_before_libc() -> list[bytes]:
    """The names of the program, which is empty, and of the files whose symbols take the place of libc's."""
    names = []
    handle, libc = ctypes.CDLL(None)._handle, ctypes.CDLL("libc.so.6")._handle
    while handle != libc:
        entry = _LinkMap.from_address(handle)
        if not entry.name.startswith(b"linux-vdso"):  # the kernel's functions are for libc alone
            names.append(entry.name)
        handle = entry.next
    return names


def _empty_library(dependencies: list[bytes]) -> bytes:
    """A 64-bit ELF shared object with no code: its header, three segments, a null symbol, names and dynamic tags."""
    dt_null, dt_needed, dt_strtab, dt_symtab, dt_strsz = 0, 1, 5, 6, 10
    et_dyn, pt_load, pt_dynamic, pt_gnu_stack, read_write = 3, 1, 2, 0x6474E551, 6
    header, segment, null_symbol = struct.Struct("=16sHHIQQQIHHH6x"), struct.Struct("=IIQQQQQQ"), bytes(24)

    names, tags = b"\0", []
    for name in dependencies:
        tags += [dt_needed, len(names)]
        names += name + b"\0"
    names += bytes(-len(names) % 8)
    symbols_at = header.size + 3 * segment.size
    names_at = symbols_at + len(null_symbol)
    tags_at = names_at + len(names)
    tags += [dt_symtab, symbols_at, dt_strtab, names_at, dt_strsz, len(names), dt_null, 0]
    tags_size = 8 * len(tags)
    size = tags_at + tags_size

    with open("/proc/self/exe", "rb") as program:
        identity, _, machine, version, _, _, _, flags, *_ = header.unpack(program.read(header.size))
    parts = [
        header.pack(identity, et_dyn, machine, version, 0, header.size, 0, flags, header.size, segment.size, 3),
        segment.pack(pt_load, read_write, 0, 0, 0, size, size, os.sysconf("SC_PAGESIZE")),
        segment.pack(pt_dynamic, read_write, tags_at, tags_at, tags_at, tags_size, tags_size, 8),
        segment.pack(pt_gnu_stack, read_write, 0, 0, 0, 0, 0, 16),  # or the loader would make the stack executable
        null_symbol,
        names,
        struct.pack(f"={len(tags)}Q", *tags),
    ]
    return b"".join(parts)
