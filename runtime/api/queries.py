"""Queries about the run as a whole."""

from typing import Any

from runtime.api.context import format_node_id
from runtime.api.refs import ObjectRef
from runtime.api.session import get_client
from runtime.protocol.messages import ExplainObjects, GetMachines, GetResources, GetState


def cluster_resources() -> dict[str, float]:
    """Return the run's total resources by name."""
    return dict(get_client().connection.request(GetResources).result["total"])


def available_resources() -> dict[str, float]:
    """Return the resources that are free now. As on Ray, a resource with none free is omitted."""
    return dict(get_client().connection.request(GetResources).result["free"])


def nodes() -> list[dict[str, Any]]:
    """Return a dict with Ray's keys for each machine, including those that have been lost."""
    return [
        {
            "NodeID": format_node_id(machine["id"]),
            "Alive": machine["resources"] is not None,
            "NodeManagerHostname": machine["hostname"],
            "NodeManagerAddress": machine["ip"],
            "Resources": machine["resources"] or {},
        }
        for machine in get_client().connection.request(GetMachines).result
    ]


def state() -> dict[str, Any]:
    """Return the run's tasks, actors, objects, processes and resources, with holders and reasons for waits."""
    client = get_client()
    client.references.flush()
    return dict(client.connection.request(GetState).result)


def explain(refs: ObjectRef[Any] | list[ObjectRef[Any]]) -> str:
    """Return why these references are not ready, or "" if they are."""
    object_ids = [ref.id for ref in (refs if isinstance(refs, list) else [refs])]
    return str(get_client().connection.request(ExplainObjects, object_ids).result)


def list_named_actors(all_namespaces: bool = False) -> list[Any]:
    """Return the actor names in the run's namespace, or dicts of "name" and "namespace" for all."""
    actors = [
        {"name": actor["registered_name"], "namespace": actor["namespace"]}
        for actor in state()["actors"]
        if actor["registered_name"]
    ]
    if all_namespaces:
        return actors
    return [actor["name"] for actor in actors if actor["namespace"] == get_client().run.namespace]
