"""With this directory on PYTHONPATH, every Python process loses what macOS lacks, and gains its known limits."""

import ctypes
import errno
import fcntl
import os
import resource
import select
import selectors
import socket
import stat
import sys
import termios
from collections import namedtuple

import psutil

os.environ["NESTUNE_PORTABLE"] = "1"
ROOT = os.path.abspath(f"{__file__}/../../../../..")
OWN_DIRECTORIES = tuple(f"{ROOT}/{package}/" for package in ("runtime", "tuner", "searchers"))

for module, prefixes in {
    os: "memfd_create MFD_ sched_getaffinity sched_setaffinity pipe2 eventfd EFD_ pidfd_open waitid posix_fallocate "
    "posix_fadvise copy_file_range splice fdatasync O_TMPFILE O_PATH getxattr setxattr listxattr",
    select: "epoll EPOLL POLLRDHUP",
    socket: "MSG_CMSG_CLOEXEC SOCK_CLOEXEC SOCK_NONBLOCK SO_PEERCRED SCM_CREDENTIALS",
    fcntl: "F_OFD_ F_SETPIPE_SZ F_GETPIPE_SZ F_ADD_SEALS",
    resource: "prlimit",
}.items():
    for name in [name for name in dir(module) if name.startswith(tuple(prefixes.split()))]:
        delattr(module, name)
selectors.DefaultSelector = selectors.PollSelector
os.process_cpu_count = os.cpu_count


def raise_os_error(code):
    raise OSError(code, os.strerror(code))


def audit_event(event, arguments):
    """psutil and the tests still have /proc and fork."""
    if event in ("open", "os.listdir", "os.scandir"):
        path = arguments[0]
        is_kernel_file = isinstance(path, str) and path.startswith(("/proc/", "/sys/"))
        if is_kernel_file and sys._getframe(1).f_code.co_filename.startswith(OWN_DIRECTORIES):
            raise_os_error(errno.ENOENT)
    elif event == "os.fork":
        assert not sys._getframe(1).f_code.co_filename.startswith(OWN_DIRECTORIES), "forked"
    elif event == "ctypes.dlsym" and arguments[1] == "prctl":
        raise AttributeError("prctl")
    elif event == "socket.connect" and isinstance(path := arguments[1], str):
        if path.startswith("/proc/") or len(os.fsencode(path)) > 103:
            raise_os_error(errno.ENOENT)
    elif (
        event == "resource.setrlimit" and arguments[0] == resource.RLIMIT_NOFILE and arguments[1][0] > 10_240
    ):
        raise ValueError("current limit exceeds maximum limit")


def patch_attribute(owner):
    """The decorated function is given the real one first."""

    def decorate(function):
        real = getattr(owner, function.__name__)

        def replacement(*arguments, **options):
            return function(real, *arguments, **options)

        setattr(owner, function.__name__, replacement)

    return decorate


@patch_attribute(os)
def waitpid(real, pid, options):
    return raise_os_error(errno.EINVAL) if options >> 8 else real(pid, options)


@patch_attribute(os)
def sendfile(real, target, *rest):
    return real(target, *rest) if stat.S_ISSOCK(os.fstat(target).st_mode) else raise_os_error(errno.ENOTSOCK)


@patch_attribute(socket)
def socketpair(real, *arguments):
    pair = real(*arguments)
    for end in pair:
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)  # Linux doubles it.
    return pair


@patch_attribute(socket.socket)
def sendmsg(real, sock, *arguments):
    unread = int.from_bytes(fcntl.ioctl(sock, termios.TIOCOUTQ, bytes(4)), sys.byteorder)
    return raise_os_error(errno.EMSGSIZE) if unread > 6000 else real(sock, *arguments)


@patch_attribute(socket.socket)
def shutdown(real, sock, how):
    poller = select.poll()
    poller.register(sock, select.POLLHUP)
    return raise_os_error(errno.ENOTCONN) if poller.poll(0) else real(sock, how)


Memory, OpenFile = namedtuple("Memory", "rss vms"), namedtuple("OpenFile", "path fd")
linux_memory_info = psutil.Process.memory_info


@patch_attribute(psutil.Process)
def memory_info(real, process):
    return Memory(*real(process)[:2])


@patch_attribute(psutil.Process)
def memory_full_info(real, process):
    raise psutil.AccessDenied(process.pid)


@patch_attribute(psutil.Process)
def open_files(real, process):
    return [OpenFile(*file[:2]) for file in real(process)]


def proc_pid_rusage(pid, flavor, usage):
    """Fills in ri_phys_footprint, which leaves out pages that are mapped from files."""
    assert (flavor, ctypes.sizeof(usage)) == (0, 96)
    try:
        info = linux_memory_info(psutil.Process(pid))
    except psutil.Error:
        return -1
    ctypes.c_uint64.from_buffer(usage, 72).value = info.rss - info.shared
    return 0


ctypes.CDLL.proc_pid_rusage = staticmethod(proc_pid_rusage)
soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
if sys.argv[0] != "-c":  # A user's script, and not a process that the runtime has started.
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(soft, 256), hard))
sys.addaudithook(audit_event)
