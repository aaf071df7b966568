"""Gives one of the test's own processes a console's event, in the way that Windows does: on a new thread."""

import ctypes
from ctypes import wintypes

import psutil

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


def family(popen):
    """A launcher, its Pythons and the program."""
    return [parent := psutil.Process(popen.pid), *parent.children(recursive=True)]


def send_to_all(popen, event):
    """The oldest first, which is the order that could cut the program short."""
    for each in family(popen):
        if each.name().lower().startswith(("python", "llama")) and not is_redirector(each):
            send(each.pid, event)


def is_redirector(process):
    return any(child.name().lower().startswith("python") for child in process.children())
