"""The names that Ray has in `ray.actor`."""

from runtime.api.actors import ActorClass, ActorHandle, exit_actor

__all__ = ["ActorClass", "ActorHandle", "exit_actor"]
