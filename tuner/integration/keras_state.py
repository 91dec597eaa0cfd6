"""The training state that a Keras model file omits: that of other callbacks, and of random generators."""

import pickle
import random
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

_STATE_FILE = "training_state.pkl"
_CALLBACK_ATTRIBUTES = {
    keras.callbacks.EarlyStopping: ("best", "best_epoch", "best_weights", "wait"),
    keras.callbacks.ReduceLROnPlateau: ("best", "cooldown_counter", "wait"),
    keras.callbacks.ModelCheckpoint: ("best",),
}


def save_training_state(
    directory: str, model: Any, callbacks: Sequence[Any], best_logs: dict[str, Any]
) -> None:
    """Write the state to `directory`. `best_logs` are those of the epoch that EarlyStopping would restore."""
    state = {
        "best_logs": best_logs,
        "callbacks": {
            kind.__name__: [
                {name: getattr(callback, name) for name in names if hasattr(callback, name)}
                for callback in callbacks
                if isinstance(callback, kind)
            ]
            for kind, names in _CALLBACK_ATTRIBUTES.items()
        },
        "seeds": [keras.ops.convert_to_numpy(variable) for variable in _get_seed_variables(model)],
        "shuffle_epoch": getattr(_find_data_adapter(), "_epoch", None),
        "random": random.getstate(),
        "numpy": np.random.get_state(),
        "torch": sys.modules["torch"].get_rng_state().numpy() if keras.backend.backend() == "torch" else None,
    }
    Path(directory, _STATE_FILE).write_bytes(pickle.dumps(state))


def load_training_state(
    directory: str, model: Any, callbacks: Sequence[Any], is_clone: bool
) -> dict[str, Any]:
    """Apply the state in `directory`, if it has one, and return its `best_logs`."""
    path = Path(directory, _STATE_FILE)
    if not path.exists():
        return {}
    state = pickle.loads(path.read_bytes())
    for kind in _CALLBACK_ATTRIBUTES:
        if is_clone and kind is keras.callbacks.ModelCheckpoint:
            continue  # Its `best` describes a file in the other trial's directory.
        matching_callbacks = [callback for callback in callbacks if isinstance(callback, kind)]
        for callback, attributes in zip(matching_callbacks, state["callbacks"][kind.__name__], strict=False):
            vars(callback).update(attributes)
    if not is_clone:  # A clone must not repeat the draws of its source.
        for variable, value in zip(_get_seed_variables(model), state["seeds"], strict=False):
            variable.assign(value)
        if state["shuffle_epoch"] is not None and hasattr(adapter := _find_data_adapter(), "_epoch"):
            adapter._epoch = state["shuffle_epoch"]
        random.setstate(state["random"])
        np.random.set_state(state["numpy"])
        if state["torch"] is not None and (torch := sys.modules.get("torch")):
            torch.set_rng_state(torch.from_numpy(state["torch"]))
    return dict(state["best_logs"])


def _find_data_adapter() -> Any:
    """Return the training data's adapter, whose shuffle is seeded by its own count of epochs."""
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "fit")
    return next(
        (
            frame.f_locals["epoch_iterator"].data_adapter
            for frame in frames
            if "epoch_iterator" in frame.f_locals
        ),
        None,
    )


def _get_seed_variables(model: Any) -> list[Any]:
    return [variable for variable in model.variables if variable.name == "seed_generator_state"]
