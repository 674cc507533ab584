"""Wrappers that make a program's system calls fail: `NAME ERRNO PROGRAM...`."""

from tests.lab.base import SOURCES
from tests.lab.parts import part
from tests.lab.toolchain import compile_c

SOURCE = SOURCES / "c/refuse_calls.c"


@part("old-kernel", sources=[SOURCE])
def old_kernel(directory):
    """Every call that is newer than Linux 4.18, whose last was rseq."""
    compile_c(SOURCE, directory / "old-kernel", "-DCOMPARISON=BPF_JGT", "-DCALL=SYS_rseq")


@part("no-unloading", sources=[SOURCE])
def no_unloading(directory):
    flags = ("-DCOMPARISON=BPF_JEQ", "-DCALL=SYS_delete_module")
    compile_c(SOURCE, directory / "no-unloading", *flags)
