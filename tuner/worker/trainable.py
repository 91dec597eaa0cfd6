"""What a Tuner runs: a function or a Trainable class, with its parameters and resources."""

import contextlib
import os
import time
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from runtime.util import get_node_ip_address
from tuner.core.metrics import DICT_TYPES, format_date
from tuner.core.resources import PlacementGroupFactory, to_placement_group
from tuner.storage.checkpoint import Checkpoint
from tuner.storage.files import write_file

_DICT_CHECKPOINT_FILE = "_dict_checkpoint.pkl"
_COUNTERS_FILE = ".trainable_counters"  # The iteration and training time, for `Trainable.restore`.

Resources = Mapping[str, Any] | PlacementGroupFactory


class TrainingResult(NamedTuple):
    """The return value of `Trainable.save`."""

    checkpoint: Checkpoint
    metrics: dict[str, Any]


class Trainable:
    """Training as a class: `setup` once, then `step` until a result says done or the trial is stopped.

    Outside a fit, use an instance directly through `train`, `save`, `restore` and `stop`.
    """

    config: dict[str, Any]
    iteration = 0  # The number of completed steps.
    trial_id = "default"
    trial_name = "default"
    logdir = "."
    trial_resources: PlacementGroupFactory | None = None
    _setup_parameters: Mapping[str, Any] = MappingProxyType({})
    _last_train_result: Mapping[str, Any] = MappingProxyType({})
    _total_train_s = 0.0
    _restored_counters = (0, 0.0)  # `iteration` and `_total_train_s` at the last `restore`.

    def __init__(self, config: dict[str, Any] | None = None) -> None:
        self.config = config or {}
        self.setup(self.config, **self._setup_parameters)

    @property
    def training_iteration(self) -> int:
        """The number of completed steps."""
        return self.iteration

    def get_config(self) -> dict[str, Any]:
        """Return the config."""
        return self.config

    def setup(self, config: dict[str, Any]) -> None:
        """Create the model and its data. Values from `with_parameters` arrive as keyword arguments."""

    def step(self) -> dict[str, Any]:
        """Train for one iteration and return its metrics. `"done": True` ends the trial."""
        raise NotImplementedError

    def save_checkpoint(self, checkpoint_dir: str) -> dict[str, Any] | None:
        """Write files into the directory, or return a dict."""
        return None

    def load_checkpoint(self, checkpoint: Any) -> None:
        """Load the dict that `save_checkpoint` returned, or else the directory at the path `checkpoint`."""
        raise NotImplementedError(f"{type(self).__name__} saves checkpoints, so it needs load_checkpoint().")

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        """Under `reuse_actors`, switch to `new_config` and return True. Otherwise a new object is created."""
        return False

    def cleanup(self) -> None:
        """Release resources when the trial ends."""

    def train(self) -> dict[str, Any]:
        """Run one `step`, and return its metrics with the automatic ones added."""
        start_time = time.monotonic()
        metrics = self.step()
        if not isinstance(metrics, Mapping):
            raise ValueError(f"{type(self).__name__}.step() must return a dict of metrics, got {metrics!r}.")
        step_s = time.monotonic() - start_time
        self.iteration += 1
        self._total_train_s += step_s
        result = {
            "done": False,
            "training_iteration": self.iteration,
            "trial_id": self.trial_id,
            "date": format_date(time.time()),
            "timestamp": int(time.time()),
            "time_this_iter_s": step_s,
            "time_total_s": self._total_train_s,
            "pid": os.getpid(),
            "hostname": os.uname().nodename,
            "node_ip": get_node_ip_address(),
            "config": self.config,
            "time_since_restore": self._total_train_s - self._restored_counters[1],
            "iterations_since_restore": self.iteration - self._restored_counters[0],
        }
        self._last_train_result = result = {**metrics, **result, **metrics}
        return result

    def save(self, checkpoint_dir: str | os.PathLike[str] | None = None) -> TrainingResult:
        """Save a checkpoint in `checkpoint_dir`, or in a new temporary directory."""
        import tempfile

        checkpoint = Checkpoint(
            tempfile.mkdtemp(prefix="checkpoint_") if checkpoint_dir is None else checkpoint_dir
        )
        os.makedirs(checkpoint.path, exist_ok=True)
        save_instance(self, checkpoint.path, self._total_train_s)
        return TrainingResult(checkpoint, dict(self._last_train_result))

    def restore(self, checkpoint_path: str | os.PathLike[str] | Checkpoint | TrainingResult) -> None:
        """Load a checkpoint from `save` or from a fit's `Result`, and continue its iteration count."""
        source = (
            checkpoint_path.checkpoint if isinstance(checkpoint_path, TrainingResult) else checkpoint_path
        )
        checkpoint = source if isinstance(source, Checkpoint) else Checkpoint(source)
        with checkpoint.as_directory() as directory:
            with contextlib.suppress(FileNotFoundError), open(f"{directory}/{_COUNTERS_FILE}") as file:
                iteration, total_train_s = file.read().split()
                self.iteration, self._total_train_s = int(iteration), float(total_train_s)
            self._restored_counters = self.iteration, self._total_train_s
            load_instance(self, directory)

    def stop(self) -> None:
        """Call `cleanup`."""
        self.cleanup()


def save_instance(instance: Trainable, directory: str, total_train_s: float) -> None:
    """Call `instance.save_checkpoint`, and write a dict that it returns into `directory`."""
    from tuner.storage.pickles import dump_pickle

    state: object = instance.save_checkpoint(directory)
    write_file(f"{directory}/{_COUNTERS_FILE}", f"{instance.iteration} {total_train_s}".encode())
    if isinstance(state, DICT_TYPES):
        write_file(f"{directory}/{_DICT_CHECKPOINT_FILE}", dump_pickle(state))
    elif state is not None and str(state) != directory:
        raise ValueError(
            f"{type(instance).__name__}.save_checkpoint() returned {state!r}. "
            "Write files into the directory that it is given and return None, or return a dict."
        )


def load_instance(instance: Trainable, directory: str) -> None:
    """Call `instance.load_checkpoint` with what `save_instance` wrote into `directory`."""
    from tuner.storage.pickles import load_checkpoint_pickle

    path = f"{directory}/{_DICT_CHECKPOINT_FILE}"
    instance.load_checkpoint(load_checkpoint_pickle(path) if os.path.exists(path) else directory)


class BoundTrainable:
    """A function or class together with what `with_parameters` and `with_resources` gave it."""

    initial_checkpoint: Checkpoint | None = None  # For trials that have none of their own: `run(restore=)`.

    def __init__(
        self,
        code: Any,
        parameters: Mapping[str, Any],
        resources: PlacementGroupFactory | Callable[[dict[str, Any]], Resources] | None,
    ) -> None:
        self.code = code
        self.parameters = parameters
        self.resources = resources
        self.is_class = isinstance(code, type)
        function = code
        while not hasattr(function, "__name__") and hasattr(function, "func"):  # A functools.partial.
            function = function.func
        self.__name__ = str(getattr(function, "__name__", type(function).__name__)).strip("<>")

    def __call__(self, config: dict[str, Any], **parameters: Any) -> Any:
        return self.code(config, **self.parameters, **parameters)

    @property
    def can_save(self) -> bool:
        """Whether it is a class that defines `save_checkpoint`."""
        return self.is_class and self.code.save_checkpoint is not Trainable.save_checkpoint

    def check_signature(self) -> None:
        """Raise TypeError unless it can be called with a config and `parameters`."""
        import inspect
        from annotationlib import Format

        code = self.code
        if self.is_class and code.step is Trainable.step:
            raise TypeError(f"{self.__name__} needs a step() method that returns a dict of metrics.")
        function, arguments = (code.setup, ("self", "config")) if self.is_class else (code, ("config",))
        if inspect.iscoroutinefunction(function):
            raise TypeError(f"{self.__name__} is async. Wrap it: lambda config: asyncio.run(train(config)).")
        try:
            signature = inspect.signature(function, follow_wrapped=False, annotation_format=Format.STRING)
            signature.bind(*arguments, **self.parameters)
        except TypeError as error:
            call = ", ".join(["config", *(f"{name}=..." for name in self.parameters)])
            raise TypeError(
                f"{self.__name__}{'.setup' * self.is_class} can't be called with ({call}): {error}. "
                "A trainable takes the config, and any other argument by name from tune.with_parameters()."
            ) from None
        except ValueError:
            pass  # Compiled code may have no signature.


# Local to the process, and resolved when a Tuner is created, so no fit can run another's trainable.
_registered_trainables: dict[str, BoundTrainable] = {}


def register_trainable(name: str, trainable: Any) -> None:
    """Let `name` stand for `trainable` wherever this process passes a trainable."""
    bound = bind_trainable(trainable)
    _registered_trainables[name] = BoundTrainable(bound.code, bound.parameters, bound.resources)
    _registered_trainables[name].__name__ = name


def bind_trainable(trainable: Any) -> BoundTrainable:
    """Return any valid trainable as a `BoundTrainable`, or raise TypeError."""
    if isinstance(trainable, BoundTrainable):
        return trainable
    if isinstance(trainable, str):
        if trainable not in _registered_trainables:
            raise TypeError(
                f"This process has registered no trainable {trainable!r}. Pass the function or class itself."
            )
        return _registered_trainables[trainable]
    if hasattr(trainable, "remote") and hasattr(trainable, "options"):
        raise TypeError(
            "The trainable is decorated with @remote. Remove that, since each trial is a task already, "
            "and request resources with tune.with_resources()."
        )
    if isinstance(trainable, Trainable):
        raise TypeError(f"Pass the class {type(trainable).__name__} itself, not an instance of it.")
    if not callable(trainable) or (isinstance(trainable, type) and not issubclass(trainable, Trainable)):
        raise TypeError(
            f"A trainable is a function of a config, or a subclass of tune.Trainable, not {trainable!r}."
        )
    request = getattr(trainable, "default_resource_request", None)
    return BoundTrainable(trainable, {}, request and (lambda config: request(config) or {}))


def with_parameters(trainable: Any, /, **parameters: Any) -> BoundTrainable:
    """Pass large or constant arguments to the function, or to `setup`. They are stored once for each fit."""
    bound = bind_trainable(trainable)
    return BoundTrainable(bound.code, {**bound.parameters, **parameters}, bound.resources)


def with_resources(
    trainable: Any, resources: Resources | Callable[[dict[str, Any]], Resources]
) -> BoundTrainable:
    """Request `resources` for each trial, instead of the default of one CPU.

    Args:
        trainable: Any trainable. It is not modified.
        resources: A dict with "cpu", "gpu" (a number or "auto"), "memory", "gpu_memory" and custom resources; a
            function of the config that returns one; or a `PlacementGroupFactory`.
    """
    bound = bind_trainable(trainable)
    return BoundTrainable(
        bound.code, bound.parameters, resources if callable(resources) else to_placement_group(resources)
    )
