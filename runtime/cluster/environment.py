"""Which parts of a submitter's environment are sent to another machine, and which stay that machine's own."""

import os
import re
import sys
from collections.abc import Callable, Mapping

from msgspec.structs import replace

from runtime.protocol.program import Program
from runtime.protocol.replica_paths import get_driver_path
from runtime.script_state.libraries import is_library_path

# These describe a machine or a job, so no change to them is sent.
MACHINE_VARIABLES = re.compile(
    r"(PATH|PYTHONPATH|PYTHONHOME|LD_LIBRARY_PATH|LD_PRELOAD|HOME|PWD|TMPDIR|HOSTNAME|NCPUS|NSLOTS|PE_HOSTFILE"
    r"|(CUDA|NVIDIA|HIP|ROCR)_VISIBLE_DEVICES|NESTUNE_(CACHE|LEASES|GRANTED_GPUS|SUM_RSS)"
    r"|(SLURM|PBS|MOAB|LSB|SGE|_CONDOR|DASK)_.*)"
)
NANNY_HASH_SEED = "PYTHONHASHSEED", "6640"
# These affect results, so they are sent even if the shell set them. Its other variables may be secrets.
_RESULT_VARIABLES = re.compile(
    r"(KERAS_(BACKEND|FLOATX)|PYTHON(HASHSEED|WARNINGS)|CUBLAS_WORKSPACE_CONFIG|NESTUNE_STORAGE|XLA_FLAGS"
    r"|TF_(CPP|DETERMINISTIC|ENABLE|USE|CUDNN)_.*|JAX_(ENABLE|DEFAULT)_.*|TUNE_.*|RAY_CHDIR_TO_TRIAL_DIR)"
)
# No path or environment variable contains a null byte.
_LIBRARIES_MARKER = "\0libraries"
_REMOVED_MARKER = "\0removed"


def make_portable(program: Program, baseline: Mapping[str, str]) -> Program:
    """Return `program` in a form that depends on no machine, unless it is in that form already.

    Its environment has only the differences from `baseline`, its path has a marker instead of the library
    directories, and its working directories are paths of the driver's machine.
    """
    context = program.context
    if _LIBRARIES_MARKER in context.path:
        return program
    changes = tuple(
        (name, value)
        for name, value in context.environment
        if not MACHINE_VARIABLES.fullmatch(name)
        and (
            baseline.get(name) != value
            or (_RESULT_VARIABLES.fullmatch(name) and (name, value) != NANNY_HASH_SEED)
        )
    )
    removals = tuple(
        (name, _REMOVED_MARKER)
        for name in sorted(baseline.keys() - dict(context.environment).keys())
        if not MACHINE_VARIABLES.fullmatch(name)
    )
    path = [_LIBRARIES_MARKER if is_library_path(entry) else entry for entry in context.path]
    context = replace(
        context,
        environment=changes + removals,
        path=tuple(dict.fromkeys([*path, _LIBRARIES_MARKER])),
        import_directory=get_driver_path(context.import_directory),
    )
    return replace(program, context=context, directory=get_driver_path(program.directory))


def localize_program(
    program: Program, environment: Mapping[str, str], get_replica_root: Callable[[], str]
) -> Program:
    """Reverse `make_portable`. A working directory that this machine lacks is created in the replica root."""

    def localize_directory(directory: str) -> str:
        if directory and not os.access(directory, os.X_OK):
            os.makedirs(directory := get_replica_root() + directory, exist_ok=True)
        return directory

    variables = {**environment, **dict(program.context.environment)}
    own_path = [entry for entry in sys.path if os.path.isabs(entry)]
    path: list[str] = []
    for entry in program.context.path:
        path += filter(is_library_path, own_path) if entry == _LIBRARIES_MARKER else [entry]
    context = replace(
        program.context,
        environment=tuple(sorted(item for item in variables.items() if item[1] != _REMOVED_MARKER)),
        path=tuple(dict.fromkeys(path + own_path)),
        import_directory=localize_directory(program.context.import_directory),
    )
    return replace(program, context=context, directory=localize_directory(program.directory))
