"""Definitions of a script mean the same after `runtime.dumps`, in a process that never ran the script."""

import pickle
import random
import subprocess
import sys
import textwrap
from dataclasses import dataclass

import pytest

import runtime

requires_python_315 = pytest.mark.skipif(sys.version_info < (3, 15), reason="requires Python 3.15")

_DUMP_CHECKS = """
import pathlib, runtime
checks = {name: value for name, value in list(globals().items()) if name.startswith("check_")}
pathlib.Path("checks.pkl").write_bytes(runtime.dumps(checks))
for check in checks.values():
    check()
"""
_RUN_CHECKS = """
import pathlib, pickle
for name, check in pickle.loads(pathlib.Path("checks.pkl").read_bytes()).items():
    check()
    print(name)
"""


@pytest.fixture
def run_checks(run_script, tmp_path):
    """`run_checks(source)` calls the script's `check_*` functions in the script, then in a new interpreter."""

    def run_checks(source):
        run_script(textwrap.dedent(source) + _DUMP_CHECKS)
        process = subprocess.run(
            [sys.executable, "-c", _RUN_CHECKS], cwd=tmp_path, capture_output=True, text=True
        )
        assert process.returncode == 0, process.stderr
        assert len(process.stdout.split()) == source.count("def check_")

    return run_checks


def test_annotations_stay_lazy(run_checks):
    run_checks("""
        import abc, dataclasses, functools, inspect, typing
        from annotationlib import Format, ForwardRef, get_annotations
        from typing import TYPE_CHECKING, NamedTuple, NotRequired, TypedDict, get_type_hints

        if TYPE_CHECKING:
            from collections.abc import Mapping

        def train(config: Mapping[str, float], epochs: int = 1) -> Later: ...

        class Later: ...

        def check_function():
            assert get_annotations(train, format=Format.STRING)["config"] == "Mapping[str, float]"
            annotations = get_annotations(train, format=Format.FORWARDREF)
            assert isinstance(annotations["config"], ForwardRef) and annotations["return"] is Later

        class Plain(abc.ABC):
            Rate = float
            lr: Rate = 0.1
            def scale(self, factor: Rate) -> Plain: ...

        class Row(NamedTuple):
            lr: float
            parent: Row | None = None

        class Base(TypedDict):
            lr: float

        class Config(Base):
            net: NotRequired[Later]

        class Unresolved(TypedDict):
            table: Mapping

        def check_classes():
            assert get_type_hints(Plain) == {"lr": float}
            assert get_type_hints(Plain.scale) == {"factor": float, "return": Plain}
            assert get_type_hints(Row) == {"lr": float, "parent": Row | None}
            assert Row(1.0) == (1.0, None)
            assert get_type_hints(Config) == {"lr": float, "net": Later}
            assert Config.__optional_keys__ == {"net"}
            assert get_annotations(Unresolved, format=Format.STRING) == {"table": "Mapping"}

        @dataclasses.dataclass
        class Options:
            optimizer: Optimizer
            required: int
            history: list[Optimizer] = dataclasses.field(default_factory=list)
            table: Mapping | None = None

        @dataclasses.dataclass(frozen=True, slots=True)
        class Optimizer:
            lr: float = 0.5

        def check_dataclasses():
            assert dataclasses.asdict(Options(Optimizer(), 1))["optimizer"] == {"lr": 0.5}
            optimizer, required, *_ = dataclasses.fields(Options)
            assert optimizer.type.evaluate() is Optimizer
            assert required.default is dataclasses.MISSING
            assert inspect.signature(Optimizer).parameters["lr"].annotation is float

        def modified(x: int): ...
        modified.__annotations__["x"] = str

        @functools.wraps(train)
        def wrapper(*args): ...

        def check_decorated_functions():
            assert modified.__annotations__ == {"x": str}
            assert get_annotations(wrapper, format=Format.STRING)["epochs"] == "int"
    """)


def test_type_parameters_and_aliases_keep_their_meaning(run_checks):
    run_checks("""
        import typing
        from collections.abc import Callable
        from typing import NewType, ParamSpec, TypeAliasType, TypeVar, TypeVarTuple, get_args, get_type_hints

        def decorate[**P, R](function: Callable[P, R], *args: P.args) -> R: ...

        class Box[T: Box, K: (int, str), *Ts]:
            item: T

        def defaults[T: Undefined = int, *Ts = *tuple[int], **P = [str]](): ...

        def check_type_parameters():
            P, R = decorate.__type_params__
            assert get_type_hints(decorate) == {"function": Callable[P, R], "args": P.args, "return": R}
            T, K, Ts = Box.__type_params__
            assert (T.__bound__, K.__constraints__, type(Ts)) == (Box, (int, str), TypeVarTuple)
            assert get_type_hints(Box)["item"] is T and Box.__parameters__ == (T, K, Ts)
            assert [parameter.__default__ for parameter in defaults.__type_params__] == [int, *tuple[int], [str]]

        type Json = int | list[Json]
        type Pair[T: int = bool] = tuple[T, T]
        type Unresolved = Undefined
        Explicit = TypeAliasType("Explicit", int)

        def check_aliases():
            assert Json.__value__ == int | list[Json] and Json.__module__ == "__main__"
            [T] = Pair.__type_params__
            assert get_args(Pair.__value__) == (T, T) and (T.__bound__, T.__default__) == (int, bool)
            assert (Unresolved.__name__, Explicit.__value__) == ("Unresolved", int)

        T = TypeVar("T", bound=int, covariant=True, default=bool)
        P, Ts, UserId = ParamSpec("P"), TypeVarTuple("Ts"), NewType("UserId", int)
        AnyStr = typing.AnyStr

        def check_constructed_parameters():
            assert (T.__bound__, T.__covariant__, T.__default__) == (int, True, bool)
            assert (P.__name__, Ts.has_default(), UserId.__supertype__) == ("P", False, int)
            assert AnyStr is typing.AnyStr
    """)


def test_closures_and_decorated_functions_keep_their_behavior(run_checks):
    run_checks("""
        import functools, xml.dom.minidom

        def make_counter():
            count = 0
            def increment():
                nonlocal count
                count += 1
            return increment, lambda: count

        increment, get_count = make_counter()
        WIDTH = 8

        def check_shared_cell():
            increment()
            assert get_count() == 1

        def check_global_in_class_body():
            class Net:
                width = WIDTH
            assert Net.width == 8

        def check_submodule():
            assert xml.dom.minidom.Document

        @functools.singledispatch
        def describe(value):
            return "object"

        @describe.register
        def _(value: list):
            return [describe(item) for item in value]

        @functools.cache
        def count_down(n):
            return n and count_down(n - 1)

        def check_decorators():
            assert describe([1]) == ["object"]
            assert count_down(3) == 0 and count_down.cache_info().currsize == 4
    """)


@requires_python_315
def test_lazy_imports_stay_lazy_and_sentinels_keep_identity(run_checks):
    run_checks("""
        import sys
        lazy import wave
        lazy import xml.dom
        lazy import xml.sax
        lazy import email.mime.text as mime_text
        lazy from fractions import Fraction
        lazy from not_installed import anything

        def check_lazy_imports(use_missing=False):
            assert not {"wave", "fractions", "xml.sax"} & sys.modules.keys()
            assert wave.Error and xml.dom.Node and xml.sax.parse and mime_text.MIMEText and Fraction(1, 2) == 0.5
            if use_missing:
                anything()

        AUTO = sentinel("AUTO")
        TABLE = frozendict(width=AUTO, scale=lambda x: 2 * x)

        def check_sentinel(width=AUTO):
            assert width is AUTO is TABLE["width"] and repr(AUTO) == "AUTO"
            assert type(TABLE) is frozendict and TABLE["scale"](1) == 2
    """)


def test_loading_copy_does_not_overwrite_original_class():
    @dataclass
    class Options:
        lr: float = 0.1

    pickled, original_init = runtime.dumps(Options()), Options.__init__
    Options.lr = 0.2
    assert type(pickle.loads(pickled)) is Options
    assert (Options.lr, Options.__init__) == (0.2, original_init)


def test_global_generator_is_pickled_by_reference():
    numpy = pytest.importorskip("numpy")
    for method in (random.shuffle, random.random, numpy.random.rand):
        assert pickle.loads(runtime.dumps(method)).__self__ is method.__self__
