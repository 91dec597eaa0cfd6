import errno
import pickle
import threading

import pytest

import runtime as ray
from runtime.exceptions import RayTaskError

pytestmark = pytest.mark.usefixtures("two_cpus")


def get_remote_error(make_error, depth=0):
    @ray.remote
    def recurse(depth):
        if depth:
            return ray.get(recurse.remote(depth - 1))
        raise make_error()

    with pytest.raises(RayTaskError) as error_info:
        ray.get(recurse.remote(depth))
    return error_info.value


@pytest.mark.parametrize("depth", [0, 4])
def test_error_keeps_type_attributes_and_traceback(depth):
    error = get_remote_error(lambda: FileNotFoundError(errno.ENOENT, "missing", "data.csv"), depth)
    assert isinstance(error, FileNotFoundError)
    assert (error.errno, error.filename, type(error.cause)) == (errno.ENOENT, "data.csv", FileNotFoundError)
    assert "raise make_error()" in str(error)
    assert "runtime/workers" not in str(error)
    assert isinstance(pickle.loads(pickle.dumps(error)), FileNotFoundError)


def test_error_whose_constructor_differs_from_args_is_rebuilt():
    class DivergedError(Exception):
        def __init__(self, epoch, loss=None):
            super().__init__(f"diverged at epoch {epoch}")
            self.epoch = epoch

    error = get_remote_error(lambda: DivergedError(3))
    assert isinstance(error, DivergedError)
    assert (str(error.cause), error.epoch) == ("diverged at epoch 3", 3)


def test_unpicklable_error_keeps_picklable_attributes():
    class LockedError(ValueError):
        pass

    def make_error():
        error = LockedError("lock is held", threading.Lock())
        error.lock, error.code = threading.Lock(), 7
        return error

    error = get_remote_error(make_error)
    assert isinstance(error, LockedError)
    assert "lock is held" in str(error.cause)
    assert error.code == 7


def test_unpicklable_error_class_keeps_name_base_and_message():
    error = get_remote_error(lambda: type("Local", (KeyError,), {"lock": threading.Lock()})("lost"))
    assert isinstance(error, KeyError)
    assert (type(error.cause).__name__, str(error.cause)) == ("Local", "'lost'")


def test_keyboard_interrupt_in_task_does_not_interrupt_caller():
    assert not isinstance(get_remote_error(KeyboardInterrupt), KeyboardInterrupt)


def test_unpicklable_result_raises_type_error():
    with pytest.raises(TypeError, match=r"The result of .*lambda.* can't be pickled"):
        ray.get(ray.remote(lambda: threading.Lock()).remote())


def test_reference_inside_error_stays_alive():
    assert (
        ray.get(get_remote_error(lambda: ValueError(ray.put("partial result"))).args[0]) == "partial result"
    )
