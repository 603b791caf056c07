"""Lets torch's own threads help with a table of kernels.

The calling thread runs the table, and offers the others their shares of each large stage. It takes back any share that
has not been begun, so a thread that has no core delays a call once at most, at its end.
"""

import ctypes
from functools import cache

import torch

from briskrl.compiler.llvm import Code

# Each thread has a word with its offer, and in another cache line a word that says it is done.
MAILBOX_BYTES, _DONE = 128, 64
_STOP = -1
# With smaller tensors, moving them between the cores' caches costs more than sharing the work saves.
_LEAST_ELEMENTS, _ELEMENTS_A_THREAD = 2**16, 2**13


def count(largest: int) -> int:
    """The threads for a program whose largest result has that many elements."""
    return (
        min(torch.get_num_threads(), largest // _ELEMENTS_A_THREAD)
        if largest >= _LEAST_ELEMENTS and openmp()
        else 1
    )


@cache
def openmp() -> list[int]:
    """The addresses of OpenMP's fork, and of the function that numbers a thread. Without them there is one thread."""
    try:
        library = ctypes.CDLL(torch._C.__file__)
        functions = library.GOMP_parallel, library.omp_get_thread_num
    except (AttributeError, OSError):
        return []
    return [ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions]


def write_fork(code: Code) -> None:
    """Starts `write_thread` in every thread, with this kernel's own arguments."""
    _, _, _, mail, threads, fork, thread = code.words(7)
    with code.loop(threads) as i:
        _store(code, code.offset(mail, i, MAILBOX_BYTES), 0)
    code.call_address(fork, thread, code.emit("ptrtoint ptr %words to i64"), threads, "0")
    # The first mailbox takes the table's status.
    code.fail_if("icmp eq i64 0, 0", code.load_shared(mail))


def write_thread(code: Code) -> None:
    numbering, run_table, table, mail, threads = code.words(5)
    number = code.emit(f"sext i32 {code.call_address(numbering, result='i32')} to i64")
    with code.when(f"icmp eq i64 {number}, 0"):
        _store(code, mail, code.call_address(run_table, table))
        with code.loop(threads, start=1) as i:
            _store(code, code.offset(mail, i, MAILBOX_BYTES), _STOP)
        code.fail_if("icmp eq i64 0, 0", "0")
    mailbox = code.offset(mail, number, MAILBOX_BYTES)
    with code.loop(str(2**63 - 1)):
        code.wait_for(mailbox)
        offer = _take(code, mailbox)
        code.fail_if(f"icmp eq i64 {offer}, {_STOP}", "0")
        with code.when(f"icmp ne i64 {offer}, 0"):
            code.call_address(run_table, offer)
            _store(code, code.offset(mailbox, _DONE), 1)


def write_share(code: Code) -> None:
    """Runs one stage, which has a table for each thread."""
    run_table, mail, count, own = code.words(4)
    tables = code.offset(code.emit("ptrtoint ptr %words to i64"), 24)
    with code.loop(count, start=1) as i:
        _store(code, code.offset(mailbox := code.offset(mail, i, MAILBOX_BYTES), _DONE), 0)
        _store(code, mailbox, *code.read_words(code.offset(tables, i, 8), 1))
    code.call_address(run_table, own)
    with code.loop(count, start=1) as i:
        offer = _take(code, mailbox := code.offset(mail, i, MAILBOX_BYTES))
        with code.when(f"icmp ne i64 {offer}, 0"):
            code.call_address(run_table, offer)
        with code.when(f"icmp eq i64 {offer}, 0"):
            code.wait_for(code.offset(mailbox, _DONE))


def _store(code: Code, address: str, word: str | int) -> None:
    code.do(f"store atomic i64 {word}, ptr {code.pointer(address)} release, align 8")


def _take(code: Code, address: str) -> str:
    return code.emit(f"atomicrmw xchg ptr {code.pointer(address)}, i64 0 acq_rel")
