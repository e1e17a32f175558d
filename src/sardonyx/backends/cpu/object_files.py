"""Lists the undefined symbols of an object file. LLVM's loader aborts the process on one that it cannot resolve."""

from __future__ import annotations

import struct
from typing import NamedTuple

_ELF_SECTION = struct.Struct("<4xI16xQQI20x")
_ELF_SYMBOL = struct.Struct("<I2xH16x")
_ELF_RELOCATION = struct.Struct("<8xII8x")
_SYMBOL_TABLE, _RELOCATIONS = 2, 4
_X86_64, _X86_64_PLT32 = 62, 4
_MACH_O_SYMBOL_TABLE = 2


class Import(NamedTuple):
    name: str
    #: Whether a call to it needs a stub, for which LLVM's loader reserves no space on x86-64.
    needs_stub: bool = False


def imports_of(code: bytes) -> list[Import]:
    return _elf_imports(code) if code.startswith(b"\x7fELF") else _mach_o_imports(code)


def _elf_imports(code: bytes) -> list[Import]:
    machine, start, count = struct.unpack_from("<18xH20xQ12xH", code)
    sections = [*_ELF_SECTION.iter_unpack(code[start : start + count * _ELF_SECTION.size])]
    names: dict[int, str] = {}
    stubs: set[int] = set()
    for kind, offset, size, link in sections:
        if kind == _SYMBOL_TABLE:
            symbols = enumerate(_ELF_SYMBOL.iter_unpack(code[offset : offset + size]))
            names = {
                index: _string(code, sections[link][1] + name)
                for index, (name, section) in symbols
                if name and not section
            }
        elif kind == _RELOCATIONS and machine == _X86_64:
            relocations = _ELF_RELOCATION.iter_unpack(code[offset : offset + size])
            stubs.update(symbol for relocation, symbol in relocations if relocation == _X86_64_PLT32)
    return [Import(name, index in stubs) for index, name in names.items() if name != "_GLOBAL_OFFSET_TABLE_"]


def _mach_o_imports(code: bytes) -> list[Import]:
    position = 32
    while (command := struct.unpack_from("<6I", code, position))[0] != _MACH_O_SYMBOL_TABLE:
        position += command[1]
    _, _, offset, count, strings, _ = command
    symbols = struct.iter_unpack("<IB11x", code[offset : offset + 16 * count])
    # An external symbol of no section is undefined, and C's names have a leading underscore here.
    return [Import(_string(code, strings + name + 1)) for name, kind in symbols if kind == 1]


def _string(code: bytes, start: int) -> str:
    return code[start : code.index(0, start)].decode()
