"""Checks that a run belongs to this user."""

import os


def check_owner(directory: int | str, address: str) -> None:
    """Raise PermissionError unless this user owns `directory`, which contains the socket `address`.

    After a run's directory is deleted, another user could recreate it and reply with a malicious pickle.
    """
    if os.stat(directory).st_uid != os.geteuid():
        raise PermissionError(f"{address} belongs to another user")
