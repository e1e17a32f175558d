"""Lists the undefined symbols of an object file. LLVM's loader aborts the process on one that it cannot resolve."""

from __future__ import annotations

import struct
from typing import NamedTuple

_ELF_SECTION = struct.Struct("<4xI16xQQI20x")
_ELF_SYMBOL = struct.Struct("<I2xH16x")
_ELF_RELOCATION = struct.Struct("<8xII8x")
_SYMBOL_TABLE, _RELOCATIONS = 2, 4
_X86_64, _X86_64_PLT32 = 62, 4

_MACH_O_SECTION = struct.Struct("<56xII16x")
_MACH_O_SYMBOL = struct.Struct("<IB11x")
_MACH_O_RELOCATION = struct.Struct("<4xI")
_MACH_O_HEADER_BYTES, _MACH_O_SEGMENT_BYTES = 32, 72
_MACH_O_SYMBOL_TABLE, _MACH_O_SEGMENT = 2, 25
#: A relocation's top five bits: its type, which is 2 for a branch on both processors, and whether it names a symbol.
_MACH_O_EXTERNAL_BRANCH = 0b0010_1


class Import(NamedTuple):
    name: str
    #: Whether a call to it needs a stub. LLVM's loader makes none for Mach-O, and reserves no space for one on x86-64.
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
    (commands,) = struct.unpack_from("<16xI", code)
    names: dict[int, str] = {}
    stubs: set[int] = set()
    position = _MACH_O_HEADER_BYTES
    for _ in range(commands):
        kind, size, offset, count, strings = struct.unpack_from("<5I", code, position)
        if kind == _MACH_O_SYMBOL_TABLE:
            symbols = enumerate(_MACH_O_SYMBOL.iter_unpack(code[offset : offset + count * _MACH_O_SYMBOL.size]))
            # An external symbol of no section is undefined, and C's names have a leading underscore here.
            names = {index: _string(code, strings + name + 1) for index, (name, flags) in symbols if flags == 1}
        elif kind == _MACH_O_SEGMENT:
            for offset, count in _MACH_O_SECTION.iter_unpack(code[position + _MACH_O_SEGMENT_BYTES : position + size]):
                relocations = _MACH_O_RELOCATION.iter_unpack(code[offset : offset + count * _MACH_O_RELOCATION.size])
                stubs.update(word & 0xFFFFFF for (word,) in relocations if word >> 27 == _MACH_O_EXTERNAL_BRANCH)
        position += size
    return [Import(name, index in stubs) for index, name in names.items()]


def _string(code: bytes, start: int) -> str:
    return code[start : code.index(0, start)].decode()
