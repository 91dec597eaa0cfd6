"""The `cloudpickle` package, under the name that Ray gives its copy."""

from pickle import PickleError, PicklingError, UnpicklingError

from cloudpickle import (
    CloudPickler,
    Pickler,
    dump,
    dumps,
    load,
    loads,
    register_pickle_by_value,
    unregister_pickle_by_value,
)

__all__ = [
    "CloudPickler", "PickleError", "Pickler", "PicklingError", "UnpicklingError", "dump", "dumps", "load",
    "loads", "register_pickle_by_value", "unregister_pickle_by_value",
]  # fmt: skip
