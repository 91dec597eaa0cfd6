"""Utilities built on tasks and actors, under the names of `ray.util`."""

from runtime.api.context import get_node_ip_address
from runtime.api.queries import list_named_actors
from runtime.util import queue
from runtime.util.actor_pool import ActorPool
from runtime.util.completion import as_completed, map_unordered
from runtime.util.serialization import deregister_serializer, inspect_serializability, register_serializer

__all__ = [
    "ActorPool", "as_completed", "deregister_serializer", "get_node_ip_address", "inspect_serializability",
    "list_named_actors", "map_unordered", "queue", "register_serializer",
]  # fmt: skip
