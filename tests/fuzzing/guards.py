"""A NumPy allocator that puts each array against an unreadable page, so that a stray access kills the process."""

import ctypes
import mmap
from functools import cache

import llvmlite.binding as llvm
import numpy as np

PAGE = mmap.PAGESIZE

# Each block is a page that holds the sizes, a guard, the pages of the data, and a guard. With a context that is
# not null the data touch the first guard, otherwise the second.
_SOURCE = f"""
declare ptr @mmap(ptr, i64, i32, i32, i32, i64)
declare i32 @mprotect(ptr, i64, i32)
declare i32 @munmap(ptr, i64)
declare ptr @memcpy(ptr, ptr, i64)
declare i64 @llvm.umin.i64(i64, i64)
declare ptr @llvm.ptrmask.p0.i64(ptr, i64)

define ptr @guarded_malloc(ptr %context, i64 %size) {{
  %padded = add i64 %size, {PAGE - 1}
  %pages = and i64 %padded, -{PAGE}
  %total = add i64 %pages, {3 * PAGE}
  %block = call ptr @mmap(ptr null, i64 %total, i32 3, i32 {mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS}, i32 -1, i64 0)
  %failed = icmp eq ptr %block, inttoptr (i64 -1 to ptr)
  br i1 %failed, label %refuse, label %guard
refuse:
  ret ptr null
guard:
  store i64 %total, ptr %block
  %size_field = getelementptr i64, ptr %block, i64 1
  store i64 %size, ptr %size_field
  %before = getelementptr i8, ptr %block, i64 {PAGE}
  %first = getelementptr i8, ptr %before, i64 {PAGE}
  %after = getelementptr i8, ptr %first, i64 %pages
  call i32 @mprotect(ptr %before, i64 {PAGE}, i32 0)
  call i32 @mprotect(ptr %after, i64 {PAGE}, i32 0)
  %slack = sub i64 %pages, %size
  %last = getelementptr i8, ptr %first, i64 %slack
  %at_end = icmp eq ptr %context, null
  %data = select i1 %at_end, ptr %last, ptr %first
  ret ptr %data
}}

define ptr @guarded_calloc(ptr %context, i64 %count, i64 %each) {{
  %size = mul i64 %count, %each
  %data = call ptr @guarded_malloc(ptr %context, i64 %size)
  ret ptr %data
}}

define internal ptr @block_of(ptr %data) {{
  %first = call ptr @llvm.ptrmask.p0.i64(ptr %data, i64 -{PAGE})
  %block = getelementptr i8, ptr %first, i64 -{2 * PAGE}
  ret ptr %block
}}

define void @guarded_free(ptr %context, ptr %data, i64 %size) {{
  %absent = icmp eq ptr %data, null
  br i1 %absent, label %done, label %release
release:
  %block = call ptr @block_of(ptr %data)
  %total = load i64, ptr %block
  call i32 @munmap(ptr %block, i64 %total)
  br label %done
done:
  ret void
}}

define ptr @guarded_realloc(ptr %context, ptr %old, i64 %size) {{
  %new = call ptr @guarded_malloc(ptr %context, i64 %size)
  %failed = icmp eq ptr %new, null
  br i1 %failed, label %done, label %move
move:
  %block = call ptr @block_of(ptr %old)
  %size_field = getelementptr i64, ptr %block, i64 1
  %old_size = load i64, ptr %size_field
  %kept = call i64 @llvm.umin.i64(i64 %size, i64 %old_size)
  call ptr @memcpy(ptr %new, ptr %old, i64 %kept)
  call void @guarded_free(ptr %context, ptr %old, i64 %old_size)
  br label %done
done:
  ret ptr %new
}}
"""
_FUNCTIONS = ("malloc", "calloc", "realloc", "free")
#: The position of PyDataMem_SetHandler in NumPy's table of C functions.
_SET_HANDLER = 304
_CAPSULE_NAME = b"mem_handler"


class _Handler(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char * 127),
        ("version", ctypes.c_uint8),
        *((field, ctypes.c_void_p) for field in ("context", *_FUNCTIONS)),
    )


@cache
def handler():
    """The engine comes with it, because it owns the code."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_default_triple().create_target_machine()
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(_SOURCE), machine)
    engine.finalize_object()
    return _Handler(b"guarded", 1, None, *(engine.get_function_address(f"guarded_{f}") for f in _FUNCTIONS)), engine


def guard_arrays(at_start):
    """From now on, guard the start or the end of every array. There is no way back: call it in a child process."""
    guarded, _ = handler()
    guarded.context = int(at_start)
    pointer, text, python = ctypes.c_void_p, ctypes.c_char_p, ctypes.py_object
    contents = ctypes.PYFUNCTYPE(ctypes.POINTER(pointer), python, text)(("PyCapsule_GetPointer", ctypes.pythonapi))
    capsule = ctypes.PYFUNCTYPE(python, pointer, text, pointer)(("PyCapsule_New", ctypes.pythonapi))
    set_handler = ctypes.PYFUNCTYPE(python, python)(contents(np._core._multiarray_umath._ARRAY_API, None)[_SET_HANDLER])
    set_handler(capsule(ctypes.addressof(guarded), _CAPSULE_NAME, None))
