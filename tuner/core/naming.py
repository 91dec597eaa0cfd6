"""The ids, names, directory names and seeds of trials."""

import re
import sys
import zlib
from collections.abc import Callable, Mapping
from typing import Any

from tuner.core.metrics import format_date, to_plain_data
from tuner.core.trial import Trial

type NameCreator = Callable[[Trial], str]

# Hydra's override grammar rejects "=", "," and non-ASCII characters in an unquoted value.
_UNSAFE_PATTERN = re.compile(r"[^A-Za-z0-9_.+-]")
_UNSAFE_IN_CUSTOM_NAME_PATTERN = re.compile(
    r"[^\w.,=+-]", 0 if sys.getfilesystemencoding() == "utf-8" else re.ASCII
)
_MAX_NAME_BYTES = 200  # File systems allow 255.
# The files beside the trial directories.
_RESERVED_PATTERN = re.compile(
    r"\.requests|journal\.jsonl|(tuner|callbacks|searcher-[01])\.pkl|experiment_state-|pbt_(global|policy_)",
    re.IGNORECASE,
)


def to_directory_name(
    text: str, max_bytes: int = _MAX_NAME_BYTES, unsafe_pattern: re.Pattern[str] = _UNSAFE_PATTERN
) -> str:
    """Return `text` as one path component that needs no quoting and is valid in any locale."""
    name = unsafe_pattern.sub("_", text).encode()[:max_bytes].decode(errors="ignore")
    return name if name.strip(".") else "_"


def derive_seed(*parts: object) -> int:
    """Return a seed that numpy, torch and Keras all accept, and that is the same in every process."""
    import hashlib

    return int.from_bytes(hashlib.blake2s(repr(parts).encode(), digest_size=4).digest(), "big") >> 1


class TrialNamer:
    """Names the trials of the experiment `uid`."""

    def __init__(
        self,
        uid: str,
        is_adaptive: bool,
        name_creator: NameCreator | None = None,
        directory_creator: NameCreator | None = None,
    ) -> None:
        self._uid = uid
        self._is_adaptive = is_adaptive
        self._name_creator = name_creator
        self._directory_creator = directory_creator
        self._used_directories: set[str] = set()

    def get_trial_id(self, index: int) -> str:
        """Return the id of the trial at `index`."""
        if self._is_adaptive:
            # Multiplication by an odd number permutes the 32-bit integers, so ids never collide.
            return f"{(zlib.crc32(self._uid.encode()) + index) * 0x9E3779B1 % 2**32:08x}"
        return f"{self._uid[:5]}_{index:05d}"

    def name_trial(self, trial: Trial, varied_values: Mapping[str, Any], now: float) -> str:
        """Set the tag and name of a new trial, and return the name of its directory."""
        settings = ",".join(f"{key}={_format_value(value)}" for key, value in varied_values.items())
        trial.varied_keys = tuple(varied_values)
        trial.experiment_tag = f"{trial.index}_{settings}" if settings else str(trial.index)
        if self._name_creator:
            trial.name = _call_creator(self._name_creator, trial, "trial_name_creator")
        if not self._directory_creator:
            prefix = to_directory_name(trial.name if self._name_creator else trial.trainable_name, 60)
            tag = to_directory_name(trial.experiment_tag.replace("=", "-"), 100)
            return f"{prefix}_{trial.trial_id}_{tag}_{format_date(now)}"
        name = _call_creator(self._directory_creator, trial, "trial_dirname_creator")
        name = to_directory_name(name, unsafe_pattern=_UNSAFE_IN_CUSTOM_NAME_PATTERN)
        while name.casefold() in self._used_directories or _RESERVED_PATTERN.match(name):
            name = f"{trial.trial_id}_{name}" if _RESERVED_PATTERN.match(name) else f"{name}_{trial.trial_id}"
        return name

    def reserve_directory(self, directory: str) -> None:
        """Prevent later trials from getting the name `directory`."""
        if self._directory_creator:
            self._used_directories.add(directory.casefold())


def _format_value(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(to_plain_data(value, 10))[:40]


def _call_creator(creator: NameCreator, trial: Trial, option: str) -> str:
    name = creator(trial)
    if not isinstance(name, str):
        raise TypeError(f"{option} must return a str, got {name!r} for trial {trial.trial_id}.")
    return name
