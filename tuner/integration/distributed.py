"""A trial of several processes on one machine, in the environment that `torchrun` would give them."""

import contextlib
import importlib.util
import multiprocessing
import multiprocessing.connection
import os
import pickle
import socket
import sys
import traceback
import warnings
from types import GeneratorType
from typing import Any

import runtime
from tuner.core.resources import PlacementGroupFactory, to_placement_group
from tuner.worker.session import discard_reports, get_context, raise_if_stopped, report
from tuner.worker.trainable import BoundTrainable, bind_trainable
from tuner.worker.trial_task import to_metrics

_HOST = "127.0.0.1"
_LOOPBACK_INTERFACE = "lo" if sys.platform == "linux" else "lo0"


class RankError(RuntimeError):
    """A rank of a distributed trial died, or raised an exception that can't be transferred."""


def make_distributed(trainable: Any, num_processes: int) -> BoundTrainable:
    """Return a trainable that runs the function `trainable` in `num_processes` ranks.

    Each rank has RANK, LOCAL_RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT set, so that
    `torch.distributed.init_process_group()`, Lightning and Accelerate need no arguments. Only rank 0's reports
    count. A stop, or the failure of any rank, ends all ranks.

    The resources of `trainable` are those of one rank. `with_resources` on the result sets the total instead.
    """
    if isinstance(num_processes, bool) or not isinstance(num_processes, int) or num_processes < 1:
        raise ValueError(f"num_processes must be a positive integer, got {num_processes!r}.")
    bound = bind_trainable(trainable)
    if bound.is_class:
        raise TypeError(f"make_distributed() takes a function, and {bound.__name__} is a Trainable class.")
    request = bound.resources
    return BoundTrainable(
        _RankSupervisor(bound.code, bound.__name__, num_processes),
        bound.parameters,
        (lambda config: _scale_resources(request(config), num_processes))
        if callable(request)
        else _scale_resources(request or {}, num_processes),
    )


def _scale_resources(rank_resources: Any, rank_count: int) -> PlacementGroupFactory:
    bundle, *other_bundles = to_placement_group(rank_resources).bundles
    if any(isinstance(amount, str) for amount in bundle.values()):
        raise ValueError('A rank can\'t have {"gpu": "auto"}. Give each rank a GPU, or a fraction of one.')
    total = {name: amount * (1 if name == "gpu_memory" else rank_count) for name, amount in bundle.items()}
    return PlacementGroupFactory([total, *other_bundles])


class _RankSupervisor:
    """The trial's own process: it hosts the rendezvous, starts the ranks, and waits for them."""

    def __init__(self, function: Any, name: str, rank_count: int) -> None:
        self.function, self.__name__, self.rank_count = function, name, rank_count

    def describe_inputs(self) -> dict[str, Any]:
        """Return what a resume compares."""
        return {"trainable": self.function, "num_processes": self.rank_count}

    def __call__(self, config: dict[str, Any], **parameters: Any) -> None:
        torch = importlib.import_module("torch") if importlib.util.find_spec("torch") else None
        can_fork = sys.platform == "linux" and not (torch and torch.cuda.is_initialized())
        context: Any = multiprocessing.get_context("fork" if can_fork else "spawn")
        rank_trainable = BoundTrainable(self.function, parameters, None)
        errors, processes = context.SimpleQueue(), []
        # The port stays bound for the whole trial, so no other trial can be given it.
        listener = socket.create_server((_HOST, 0), backlog=socket.SOMAXCONN)
        port = listener.getsockname()[1]
        try:
            for rank in range(self.rank_count):
                arguments = (rank_trainable, config, rank, self.rank_count, port, errors)
                processes.append(context.Process(target=_run_rank, args=arguments, name=f"rank {rank}"))
                with warnings.catch_warnings(
                    action="ignore", category=DeprecationWarning
                ):  # About our threads.
                    processes[-1].start()
            # Rank 0 would listen on every interface. The store's threads start after the forks.
            store = torch and torch.distributed.TCPStore(
                _HOST, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
            )
            _wait_for_ranks(processes, errors)
            del store
        finally:
            listener.close()
            for process in processes:
                process.kill()
            for process in processes:
                process.join()


def _wait_for_ranks(processes: list[Any], errors: Any) -> None:
    """Return when all ranks have succeeded. Raise at the first failure, or when the trial is stopped."""
    while True:
        # Polled, because a rank's own children inherit its sentinel and may outlive it.
        exit_codes = [process.exitcode for process in processes]
        if exit_codes[0] is not None:
            raise_if_stopped()
        if not errors.empty():
            raise pickle.loads(errors.get())
        for rank, code in enumerate(exit_codes):
            if code:
                raise RankError(
                    f"Rank {rank} "
                    + (f"was killed by signal {-code}." if code < 0 else f"exited with code {code}.")
                )
        running = [
            process.sentinel for process, code in zip(processes, exit_codes, strict=True) if code is None
        ]
        if not running:
            return
        multiprocessing.connection.wait(running, timeout=0.1)


def _run_rank(
    trainable: BoundTrainable, config: dict[str, Any], rank: int, rank_count: int, port: int, errors: Any
) -> None:
    try:
        _configure_rank(rank, rank_count, port)
        output = trainable(config)
        for value in output if isinstance(output, GeneratorType) else [output]:
            if value is not None:
                report(to_metrics(value, trainable))
    except Exception as error:
        errors.put(_pickle_error(error, rank))
        sys.exit(1)


def _configure_rank(rank: int, rank_count: int, port: int) -> None:
    context = get_context()
    thread_count = max(int(os.environ.get("OMP_NUM_THREADS", "1")) // rank_count, 1)
    variables = {
        **dict.fromkeys(["RANK", "LOCAL_RANK"], rank),
        **dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], rank_count),
        **dict.fromkeys(["GROUP_RANK", "NODE_RANK"], 0),
        **dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], _LOOPBACK_INTERFACE),
        "MASTER_ADDR": _HOST,
        "MASTER_PORT": port,
        "OMP_NUM_THREADS": thread_count,
        "TORCHELASTIC_RUN_ID": context.get_trial_id(),  # Lightning then starts no processes of its own.
        "TORCHELASTIC_USE_AGENT_STORE": True,
    }
    os.environ.update({name: str(value) for name, value in variables.items()})
    if rank:
        discard_reports()
    seed = context.get_trial_seed()
    runtime.seed_generators((int.from_bytes(os.urandom(4)) if seed is None else seed + rank) % 2**32)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(thread_count)
        if os.environ.get("CUDA_VISIBLE_DEVICES") and (gpu_count := torch.cuda.device_count()):
            torch.cuda.set_device(rank % gpu_count)


def _pickle_error(error: Exception, rank: int) -> bytes:
    description = f"Raised in rank {rank}:\n{''.join(traceback.format_exception(error))}"
    error.add_note(description)
    with contextlib.suppress(Exception):
        pickle.loads(pickled := runtime.dumps(error))
        return pickled
    return pickle.dumps(RankError(description))
