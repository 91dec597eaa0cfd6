"""Runs an actor's calls: one at a time, in threads, or in an asyncio event loop."""

import inspect
import threading
from collections import deque
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from runtime.api.actors import BUILT_IN_METHODS, ActorExit
from runtime.api.client import Client
from runtime.api.task_context import RunningTask, worker_state
from runtime.api.threads import InternalThread, is_user_thread
from runtime.objects.errors import format_traceback
from runtime.objects.serialization import pack
from runtime.protocol.messages import (
    ActorCallFinished,
    ActorCallStarted,
    ActorConstructed,
    EvictActor,
    EvictionRefused,
    InterruptTask,
    RunActorCall,
    StreamConsumed,
)
from runtime.protocol.records import STREAMING, Assignment, Value
from runtime.workers import execution
from runtime.workers.execution import StreamWriter, TaskResult
from runtime.workers.shutdown import flush_output
from runtime.workers.zombies import zombie_reaper

if TYPE_CHECKING:
    import asyncio


class _Call(NamedTuple):
    task: RunningTask
    assignment: Assignment


class ActorHost:
    """Runs calls one at a time on the main thread."""

    def __init__(self, client: Client, actor: RunningTask) -> None:
        self.instance: Any = None
        self.is_evicted = False
        self._client = client
        self._actor = actor
        self._queued_calls: deque[_Call] = deque()
        self._unfinished_calls: dict[int, RunningTask] = {}
        self._is_eviction_requested = False
        self._system_exit: SystemExit | None = None
        client.connection.handlers |= {
            RunActorCall: self._queue_call,
            InterruptTask: self._cancel_call,
            StreamConsumed: self._record_consumed,
            EvictActor: self._request_eviction,
        }

    def construct(self, create_instance: Callable[[], Any], saved_state: Value | None) -> TaskResult | None:
        """Call `create_instance`, which restores any `saved_state`. On failure, return the actor's final result."""
        try:
            self.instance = self._run_constructor(create_instance)
        except ActorExit:
            return self._pack_death("called exit_actor()")
        except SystemExit:
            raise
        except BaseException as error:
            cause = "could not be restored after its eviction" if saved_state else "raised in its constructor"
            return self._pack_death(f"{cause}.\n{format_traceback(error).rstrip()}")
        return None

    def serve(self, is_exit_requested: Callable[[], object]) -> TaskResult:
        """Run calls. Return why the actor ends, or its pickled instance if it is evicted."""
        connection = self._client.connection
        connection.send(ActorConstructed())

        def has_event() -> object:
            return (
                self._queued_calls or self._is_eviction_requested or self._system_exit or is_exit_requested()
            )

        while True:
            zombie_reaper.reap_orphans()
            if not self._queued_calls:
                self._client.references.flush()
            connection.wait_until(has_event)
            if isinstance(self._system_exit, ActorExit):
                return self._pack_death("called exit_actor()")
            if self._system_exit:
                raise self._system_exit
            if self._queued_calls:
                self._dispatch_call(self._queued_calls.popleft())
            elif is_exit_requested():
                return self._pack_death("has ended")
            elif result := self._try_eviction():
                return result

    def _run_constructor(self, create_instance: Callable[[], Any]) -> Any:
        return create_instance()

    def _dispatch_call(self, call: _Call) -> None:
        self._run_call(call)
        if self._queued_calls:
            self._client.connection.poll()  # One of them may have been cancelled meanwhile.

    def _run_call(self, call: _Call) -> None:
        task = call.task
        try:
            if self._begin_call(task):
                result = execution.pack_return_value(self._client, task, self._call_method(call))
            else:
                result = execution.pack_cancellation(task)
        except BaseException as error:
            self._finish_with_error(task, error)
        else:
            self._finish_call(task, result)

    def _begin_call(self, task: RunningTask) -> bool:
        """Return False if the call has been cancelled."""
        worker_state.actor_call.set(task)
        if task.options.timeout is not None:
            self._client.connection.send(ActorCallStarted(task.id))
        return not task.is_cancelled

    def _call_method(self, call: _Call) -> Any:
        name = call.task.options.method
        built_in = BUILT_IN_METHODS.get(name)
        method = partial(built_in, self.instance) if built_in else getattr(self.instance, name)
        return execution.call_function(method, call.assignment)

    def _finish_call(self, task: RunningTask, result: TaskResult) -> None:
        del self._unfinished_calls[task.id]
        flush_output()
        self._client.connection.send(ActorCallFinished(task.id, result.values, result.retry_hints))

    def _finish_with_error(self, task: RunningTask, error: BaseException) -> None:
        if isinstance(error, SystemExit):
            self._request_exit(error)
        else:
            self._finish_call(task, execution.pack_exception(task, error))

    def _request_exit(self, system_exit: SystemExit) -> None:
        self._system_exit = system_exit
        self._client.connection.wake_reader()

    def _try_eviction(self) -> TaskResult | None:
        self._is_eviction_requested = False
        thread_names = [
            thread.name
            for thread in threading.enumerate()[1:]
            if is_user_thread(thread) and not isinstance(thread, InternalThread)
        ]
        try:
            if thread_names or self._client.connection.has_async_tasks():
                raise TypeError(
                    f"it has work in the background ({', '.join(thread_names) or 'asyncio tasks'})."
                )
            result = TaskResult([pack(self.instance, "Its self")])
        except Exception as error:
            self._client.connection.send(EvictionRefused(str(error)))
            return None
        self.is_evicted = True
        return result

    def _pack_death(self, cause: str) -> TaskResult:
        return execution.pack_failure("ActorDiedError", f"The actor {self._actor.options.name} {cause}.")

    def _queue_call(self, message: RunActorCall) -> None:
        task = self._unfinished_calls[message.assignment.task_id] = RunningTask(message.assignment)
        self._queued_calls.append(_Call(task, message.assignment))

    def _cancel_call(self, message: InterruptTask) -> None:
        if task := self._unfinished_calls.get(message.task_id):
            task.is_cancelled = True

    def _record_consumed(self, message: StreamConsumed) -> None:
        if task := self._unfinished_calls.get(message.task_id):
            task.consumed_bytes = max(task.consumed_bytes, message.consumed_bytes)

    def _request_eviction(self, _: EvictActor) -> None:
        self._is_eviction_requested = True


class ThreadedActorHost(ActorHost):
    """Runs calls in up to `max_threads` threads, while the main thread reads the socket."""

    def __init__(self, client: Client, actor: RunningTask, max_threads: int) -> None:
        from queue import SimpleQueue

        super().__init__(client, actor)
        self._thread_queue: SimpleQueue[_Call] = SimpleQueue()
        self._thread_count = 0
        self._max_threads = max_threads

    def _dispatch_call(self, call: _Call) -> None:
        self._thread_queue.put(call)
        if self._thread_count < min(self._max_threads, len(self._unfinished_calls)):
            self._thread_count += 1
            InternalThread("call", self._run_queued_calls).start()

    def _run_queued_calls(self) -> None:
        thread: Any = threading.current_thread()
        while True:
            call = self._thread_queue.get()
            thread.runs_user_code = True
            self._run_call(call)
            del call
            thread.runs_user_code = False


class AsyncActorHost(ActorHost):
    """Runs calls in an event loop on a second thread, while the main thread reads the socket."""

    def __init__(self, client: Client, actor: RunningTask, max_calls: int) -> None:
        import asyncio

        super().__init__(client, actor)
        self._loop = asyncio.new_event_loop()
        self._call_slots = asyncio.Semaphore(max_calls)
        self._stream_consumed = asyncio.Event()
        self._async_tasks: dict[int, asyncio.Task[Any]] = {}
        client.connection.has_async_tasks = lambda: bool(asyncio.all_tasks(self._loop))
        InternalThread("loop", self._run_loop).start()

    def _run_loop(self) -> None:
        try:
            self._loop.run_forever()
        except BaseException as error:  # asyncio lets a background task's SystemExit end the loop.
            self._request_exit(error if isinstance(error, SystemExit) else SystemExit(1))

    def _run_constructor(self, create_instance: Callable[[], Any]) -> Any:
        """In the loop, so that the constructor can create tasks."""
        import asyncio

        async def construct_in_loop() -> tuple[Any, BaseException | None]:
            thread: Any = threading.current_thread()
            thread.runs_user_code = True
            try:
                return create_instance(), None
            except BaseException as error:
                return None, error
            finally:
                thread.runs_user_code = False

        instance, error = asyncio.run_coroutine_threadsafe(construct_in_loop(), self._loop).result()
        if error:
            raise error
        return instance

    def _dispatch_call(self, call: _Call) -> None:
        self._loop.call_soon_threadsafe(self._start_async_task, call)

    def _start_async_task(self, call: _Call) -> None:
        async_task = self._async_tasks[call.task.id] = self._loop.create_task(self._run_async_call(call))
        # A done callback also runs for a task that is cancelled before its first step. And the task is no
        # longer alive by then, so an eviction that follows the result does not count it as background work.
        async_task.add_done_callback(partial(self._finish_async_call, call.task))

    async def _run_async_call(self, call: _Call) -> TaskResult | BaseException:
        import asyncio

        task = call.task
        try:
            async with self._call_slots:
                if not self._begin_call(task):
                    raise asyncio.CancelledError
                value = self._call_method(call)
                if inspect.iscoroutine(value):
                    value = await value
                if task.options.num_returns == STREAMING:
                    await self._stream_items(
                        task, value if inspect.isasyncgen(value) else _iterate_async(value)
                    )
                    value = ()
                elif inspect.isasyncgen(value):
                    value = [item async for item in value]
                return execution.pack_return_value(self._client, task, value)
        except asyncio.CancelledError:
            raise
        except BaseException as error:  # Returned, since a SystemExit would end the loop.
            return error

    async def _stream_items(self, task: RunningTask, items: AsyncGenerator[Any, Any]) -> None:
        writer = StreamWriter(self._client, task)
        async with aclosing(items):
            async for item in items:
                writer.send_item(item)
                while not writer.can_continue():
                    self._stream_consumed.clear()
                    await self._stream_consumed.wait()
                if task.is_cancelled:  # A generator that never awaits gets no CancelledError.
                    break

    def _finish_async_call(self, task: RunningTask, async_task: asyncio.Task[Any]) -> None:
        del self._async_tasks[task.id]
        result = execution.pack_cancellation(task) if async_task.cancelled() else async_task.result()
        if isinstance(result, BaseException):
            self._finish_with_error(task, result)
        else:
            self._finish_call(task, result)

    def _cancel_call(self, message: InterruptTask) -> None:
        super()._cancel_call(message)
        self._loop.call_soon_threadsafe(self._cancel_async_task, message.task_id)

    def _cancel_async_task(self, task_id: int) -> None:
        if async_task := self._async_tasks.get(task_id):
            async_task.cancel()

    def _record_consumed(self, message: StreamConsumed) -> None:
        super()._record_consumed(message)
        self._loop.call_soon_threadsafe(self._stream_consumed.set)


async def _iterate_async(items: Any) -> AsyncGenerator[Any]:
    for item in items:
        yield item


def create_actor_host(client: Client, actor: RunningTask) -> ActorHost:
    """Return the host that suits the actor's options."""
    options = actor.options.actor
    assert options
    if options.is_async:
        return AsyncActorHost(client, actor, options.max_concurrency)
    if options.max_concurrency > 1:
        return ThreadedActorHost(client, actor, options.max_concurrency)
    return ActorHost(client, actor)
