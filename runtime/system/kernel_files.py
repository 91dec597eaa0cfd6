"""Reads files in /proc and /sys, which may be absent or disappear with their process."""

import os


def read_file(path: str) -> bytes:
    """Return the file's content, or b"" on any error. A buffered `open` would cost more than the read."""
    try:
        fd = os.open(path, os.O_RDONLY)
        try:
            chunks = []
            while chunk := os.read(fd, 65536):
                chunks.append(chunk)
            return b"".join(chunks)
        finally:
            os.close(fd)
    except OSError:
        return b""


def parse_field(table: bytes, name: bytes) -> int:
    """Return the number after `name` at the start of a line, or 0. Emulated files may contain anything."""
    start = (b"\n" + table).find(b"\n" + name)
    words = table[start + len(name) : start + len(name) + 40].split(None, 1)
    return int(words[0]) if start >= 0 and words and words[0].isdigit() else 0
