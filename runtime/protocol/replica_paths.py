"""The paths of replicas: RUN_DIRECTORY/replicas/OWNER_ID, followed by the path on the driver's machine."""

from typing import NamedTuple

from runtime.protocol.records import RUN_PREFIX

REPLICAS_DIRECTORY = "replicas"


class ReplicaPath(NamedTuple):
    """The parts of a path into a replica on any machine."""

    run_directory_name: str
    owner_id: int  # A client id, or 0 for the working directories that a machine's processes share.
    driver_path: str


def parse_replica_path(path: str) -> ReplicaPath | None:
    """Return the parts of `path`, or None if it is not in a replica."""
    match path.partition(f"/{RUN_PREFIX}")[2].split("/", 3):
        case run_suffix, directory, owner, *rest if directory == REPLICAS_DIRECTORY and owner.isdecimal():
            return ReplicaPath(RUN_PREFIX + run_suffix, int(owner), "/" + "".join(rest))
    return None


def get_driver_path(path: str) -> str:
    """Return the path on the driver's machine that `path` replicates, or else `path`."""
    parts = parse_replica_path(path)
    return parts.driver_path if parts else path
