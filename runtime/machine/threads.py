"""The variables by which libraries size their thread pools."""

from collections.abc import Mapping

_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",  # Also PyTorch and the BLAS libraries.
    "TF_NUM_INTRAOP_THREADS",
    "TF_NUM_INTEROP_THREADS",
    "PJRT_NPROC",
    "LOKY_MAX_CPU_COUNT",
    "NUMEXPR_NUM_THREADS",
    "POLARS_MAX_THREADS",
    "RAYON_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)
# Each takes precedence over OMP_NUM_THREADS, so it needs a bound only if it is inherited. Numba ignores
# OMP_NUM_THREADS, but raises if a library requests more threads than its variable allows.
_OVERRIDING_VARIABLES = (
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "GOTO_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "NUMBA_NUM_THREADS",
)


def get_thread_environment(inherited: Mapping[str, str], thread_count: int) -> dict[str, str]:
    """Return the variables that limit a worker to `thread_count` threads, or to fewer if `inherited` does.

    An inherited count is only an upper bound: PBS, HTCondor and the usual SLURM job script set it to the
    CPU count of the whole job, which concurrent workers would each use in full.
    """
    names = [*_THREAD_VARIABLES, *(name for name in _OVERRIDING_VARIABLES if name in inherited)]
    return {
        name: str(min(thread_count, _parse_count(inherited.get(name, "")) or thread_count)) for name in names
    }


def _parse_count(text: str) -> int:
    outermost = text.partition(",")[0].strip()  # OpenMP accepts one count for each nesting level.
    return int(outermost) if outermost.isdecimal() else 0
