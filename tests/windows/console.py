"""Gives one of the test's own processes a console's event, in the way that Windows does: on a new thread."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from ctypes import wintypes
from pathlib import Path

import psutil

from pymoe import programs

CTRL_C, CTRL_BREAK, CLOSE = 0, 1, 2
GRACE_MS = 5000  # after a console has closed
ALL_ACCESS = 0x1FFFFF

kernel = ctypes.WinDLL("kernel32", use_last_error=True)
kernel.OpenProcess.restype = kernel.CreateRemoteThread.restype = wintypes.HANDLE
kernel.SetConsoleCtrlHandler(None, False)  # a runner may ignore Ctrl-C, which children would inherit


def send(pid, event):
    process = wintypes.HANDLE(kernel.OpenProcess(ALL_ACCESS, False, pid))
    routine = ctypes.WinDLL("kernelbase").CtrlRoutine
    thread = wintypes.HANDLE(kernel.CreateRemoteThread(process, None, 0, routine, ctypes.c_void_p(event), 0, None))
    if thread and event == CLOSE:
        kernel.WaitForSingleObject(thread, GRACE_MS)
        kernel.TerminateProcess(process, 99)
    for handle in (thread, process):
        kernel.CloseHandle(handle)


def file_of(process):
    """Under Wine, psutil cannot tell."""
    handle, name = (
        wintypes.HANDLE(kernel.OpenProcess(ALL_ACCESS, False, process.pid)),
        ctypes.create_unicode_buffer(999),
    )
    kernel.QueryFullProcessImageNameW(handle, 0, name, ctypes.byref(wintypes.DWORD(len(name))))
    kernel.CloseHandle(handle)
    return Path(name.value)


def family(popen):
    """From pip's launcher down to the program."""
    return [parent := psutil.Process(popen.pid), *parent.children(recursive=True)]


def send_to_both(popen, event):
    """The program, and the Python that waits for it. They get it at once, which could cut the program short."""
    program = next(each for each in family(popen) if file_of(each).parent == programs.folder())
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(send, [program.ppid(), program.pid], [event] * 2))
