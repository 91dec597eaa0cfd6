"""Programs as users write them, whose `train` must return the same in a plain call and in a trial.

Each also runs in a second trial, which must not see the first one's changes, and in a nested fit.
"""

import importlib.util
import sys
import textwrap

import pytest

# The plain call comes last, because it changes the script's state.
_COMPARISON_MODULE = """
import tuner as tune


def run_trials(train, config, trial_count):
    def record_output(config):
        return {"output": repr(train(config))}

    results = tune.Tuner(
        record_output,
        param_space=config,
        tune_config=tune.TuneConfig(num_samples=trial_count, max_concurrent_trials=1),
        run_config=tune.RunConfig(verbose=0, chdir=False),
    ).fit()
    assert not results.errors, results.errors[0]
    return [result.metrics["output"] for result in results]


def compare(train, expected, config=None, is_quick=True):
    config = config or {}
    outputs = run_trials(train, config, 2 if is_quick else 1)
    [nested_output] = run_trials(lambda config: run_trials(train, config, 1)[0], config, 1)
    plain_output = train(config)
    assert plain_output == expected, plain_output
    assert outputs == [repr(plain_output)] * len(outputs), outputs
    assert nested_output == repr(repr(plain_output)), nested_output
    print("compared")
"""


def require_modules(*module_names):
    missing_names = [name for name in module_names if not importlib.util.find_spec(name)]
    return pytest.mark.skipif(bool(missing_names), reason=f"requires {missing_names}")


@pytest.fixture
def run_program(run_script, tmp_path):
    """`run_program(script, module_name=source, ...)` runs a project. `__` in a module's name stands for `/`."""

    def run_program(script, *arguments, env=None, **modules):
        for name, source in {"comparison": _COMPARISON_MODULE, **modules}.items():
            path = tmp_path / f"{name.replace('__', '/').replace('/init', '/__init__')}.py"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(textwrap.dedent(source))
        process = run_script(
            "from comparison import compare\n" + textwrap.dedent(script), *arguments, env=env
        )
        assert "compared" in process.stdout
        return process

    return run_program


# The user's modules


def test_settings_module_assigned_by_script(run_program):
    run_program(
        """
        import settings
        settings.EPOCHS, settings.NAME, settings.LAYERS = 50, "long" * 100, [8, 8]

        def train(config):
            settings.LAYERS.append(1)
            return settings.EPOCHS, len(settings.NAME), settings.LAYERS, settings.UNCHANGED

        compare(train, (50, 400, [8, 8, 1], 0.5))
        """,
        settings="EPOCHS, LAYERS, UNCHANGED = 1, [], 0.5",
    )


def test_setting_assigned_before_import_reaches_defaults_and_copies(run_program):
    run_program(
        """
        import settings
        settings.EPOCHS = 50
        import model
        settings.EPOCHS = 60
        compare(model.train, (60, 50, 50, 50, 500, 50))
        """,
        settings="EPOCHS = 1",
        model="""
            import dataclasses, settings
            from settings import EPOCHS
            STEPS = 10 * EPOCHS

            @dataclasses.dataclass
            class Options:
                epochs: int = EPOCHS

            def train(config, epochs=EPOCHS, *, limit=[EPOCHS]):
                return settings.EPOCHS, EPOCHS, epochs, limit[0], STEPS, Options().epochs
        """,
    )


def test_shared_config_dict_keeps_identity_across_modules(run_program):
    run_program(
        """
        import model
        from settings import CONFIG
        CONFIG["optimizer"]["lr"] = 0.5

        def train(config):
            CONFIG["width"] += 1
            return model.read(), model.Trainer.config is CONFIG is model.TRAINER.config

        compare(train, ((0.5, 9), True))
        """,
        settings='CONFIG = {"optimizer": {"lr": 0.1}, "width": 8}',
        model="""
            from settings import CONFIG

            class Trainer:
                config = CONFIG

            TRAINER = Trainer()
            TRAINER.config = CONFIG

            def read(config=CONFIG):
                return config["optimizer"]["lr"], CONFIG["width"]
        """,
    )


def test_settings_class_and_dataclass_instance(run_program):
    run_program(
        """
        import settings
        from settings import MISSING, Mode
        settings.Config.Optimizer.lr = 0.5
        settings.Config.added = [1]
        settings.options.mode = Mode.SLOW

        def train(config):
            is_missing = settings.is_missing(), settings.is_missing(MISSING)
            return settings.Config.Optimizer.lr, settings.Config.added, settings.options.mode is Mode.SLOW, is_missing

        compare(train, (0.5, [1], True, (True, True)))
        """,
        settings="""
            import dataclasses, enum
            MISSING = object()
            Mode = enum.Enum("Mode", "FAST SLOW")

            class Config:
                class Optimizer:
                    lr = 0.1

            @dataclasses.dataclass
            class Options:
                mode: Mode = Mode.FAST

            options = Options()

            def is_missing(value=MISSING):
                return value is MISSING
        """,
    )


def test_module_initialized_by_function_call(run_program):
    run_program(
        """
        import data
        data.load(100_000)
        data.set_scale(3)
        compare(lambda config: data.total(), 3 * sum(range(100_000)))
        """,
        data="""
            ROWS = None

            def load(row_count):
                global ROWS
                ROWS = list(range(row_count))

            def make_accessors():
                scale = 1
                def set_scale(value):
                    nonlocal scale
                    scale = value
                return set_scale, lambda: scale

            set_scale, get_scale = make_accessors()

            def total():
                return get_scale() * sum(ROWS)
        """,
    )


def test_data_drawn_at_import_equals_script_data(run_program):
    run_program(
        """
        import data

        def train(config):
            return float(data.FEATURES.sum()), data.NAMES[-1], data.SPLITS["train"] is data.FEATURES

        compare(train, train({}))
        """,
        data="""
            import numpy as np, uuid
            FEATURES = np.random.rand(100_000)
            NAMES = [uuid.uuid4().hex for _ in range(10_000)]
            SPLITS = {"train": FEATURES}
        """,
    )


def test_settings_object_with_lock_and_open_files(run_program):
    run_program(
        """
        import state
        state.STORE.epochs = 50
        state.OPTIONS["lr"] = 0.5

        def train(config):
            with state.STORE.lock, state.OPTIONS["lock"]:
                row = state.DATABASE.execute("select 7").fetchone()
                return state.STORE.epochs, state.OPTIONS["lr"], row, state.SOURCE.fileno() > 0

        compare(train, (50, 0.5, (7,), True))
        """,
        state="""
            import sqlite3, threading

            class Store:
                def __init__(self):
                    self.lock, self.epochs = threading.Lock(), 1

            STORE = Store()
            OPTIONS = {"lock": threading.RLock(), "lr": 0.1}
            DATABASE = sqlite3.connect(":memory:")
            SOURCE = open(__file__)
        """,
    )


def test_decorator_registry_with_script_classes(run_program):
    run_program(
        """
        import registry
        TABLE = list(range(100_000))

        @registry.register
        class Net:
            def size(self):
                return len(TABLE)

        def train(config):
            return list(registry.MODELS), registry.build(config["model"]).size(), registry.MODELS["Net"] is Net

        compare(train, (["Linear", "Net"], 100_000, True), {"model": "Net"})
        """,
        registry="""
            MODELS = {}

            def register(cls):
                MODELS[cls.__name__] = cls
                return cls

            def build(name):
                return MODELS[name]()

            @register
            class Linear: ...
        """,
    )


def test_registry_filled_by_subclass_hook_and_metaclass(run_program):
    run_program(
        """
        import base

        class Net(base.Model, key="net"): ...

        class Adam(metaclass=base.Registered):
            name = "adam"

        def train(config):
            return base.Model.keys, base.NAMES, Net.key, Adam.name

        compare(train, (["net"], ["adam"], "net", "adam"))
        """,
        base="""
            NAMES = []

            class Model:
                keys = []
                def __init_subclass__(cls, key):
                    cls.key = key
                    Model.keys.append(key)

            class Registered(type):
                def __init__(cls, name, bases, members):
                    NAMES.append(members["name"])
        """,
    )


def test_singledispatch_registration_by_script(run_program):
    run_program(
        """
        from encoding import encode

        class Point: ...

        @encode.register
        def _(value: Point):
            return "point"

        encode.register(int, lambda value: "int")
        compare(lambda config: [encode(value) for value in (Point(), 1, 1.5, "")], ["point", "int", "float", "any"])
        """,
        encoding="""
            import functools

            @functools.singledispatch
            def encode(value):
                return "any"

            @encode.register
            def _(value: float):
                return "float"
        """,
    )


def test_patched_functions_and_methods(run_program):
    run_program(
        """
        import functools, model
        original = model.score

        @functools.wraps(original)
        def doubled():
            return 2 * original()

        model.score = doubled
        model.Net.forward = lambda self: "patched"
        model.activate = model.tanh
        model.count = functools.cache(model.count)
        compare(model.train, (6, "patched", "tanh", True))
        """,
        model="""
            def score(): return 3
            def count(): return 0
            def tanh(): return "tanh"
            def activate(): return "relu"

            class Net:
                def forward(self): return "original"

            def train(config):
                return score(), Net().forward(), activate(), hasattr(count, "cache_info")
        """,
    )


def test_patched_descriptors(run_program):
    run_program(
        """
        from model import Net
        Net.scale = staticmethod(lambda: 2)
        Net.create = classmethod(lambda cls: cls.__name__)
        Net.depth = property(lambda self: 8)
        compare(lambda config: (Net.scale(), Net.create(), Net().depth), (2, "Net", 8))
        """,
        model="""
            class Net:
                scale = staticmethod(lambda: 1)
                create = classmethod(lambda cls: None)
                depth = property(lambda self: 1)
        """,
    )


def test_modules_imported_by_the_trainable_read_and_change_script_state(run_program):
    run_program(
        """
        import logging, registry
        registry.MODELS["script"] = 1

        def train(config):
            import log_setup, plugin
            return logging.root.level, registry.MODELS

        compare(train, (logging.ERROR, {"script": 1, "plugin": 2}))
        """,
        registry="MODELS = {}",
        plugin="from registry import MODELS\nMODELS['plugin'] = len(MODELS) + 1",
        log_setup="import logging\nlogging.basicConfig(level=logging.ERROR)",
    )


def test_seeded_generators_continue_from_the_scripts_state(run_program):
    run_program(
        """
        import copy, restoring, sampling, random
        expected = random.Random(0)
        expected.random(), sampling.GENERATOR.random()
        value = copy.copy(expected).random()

        def train(config):
            return sampling.GENERATOR.random(), restoring.RESTORED.random(), expected.random()

        compare(train, (value,) * 3)
        """,
        restoring="import copy, random\nseeded = random.Random(0)\nseeded.random()\nRESTORED = copy.copy(seeded)",
        sampling="import random\nGENERATOR = random.Random(0)",
    )


def test_namespace_package_and_side_effect_import(run_program):
    run_program(
        """
        import importlib, project.plugins.maze
        from project import registry
        registry.SIZES["script"] = 1

        def train(config):
            return importlib.import_module("project.registry").SIZES

        compare(train, {"maze": 7, "script": 1})
        """,
        project__registry="SIZES = {}",
        project__plugins__maze="from project import registry\nregistry.SIZES['maze'] = 7",
    )


def test_editable_install_found_by_import_hook(run_program, tmp_path):
    run_program(
        """
        import project
        from project import options
        options.EPOCHS = 50
        compare(project.train, 50)
        """,
        env={"PYTHONPATH": str(tmp_path / "site-packages")},
        checkout__project__init="from . import options\ndef train(config): return options.EPOCHS",
        checkout__project__options="EPOCHS = 1",
        **{
            "site-packages__sitecustomize": f"""
                import sys
                from importlib.machinery import PathFinder

                class EditableFinder:
                    def find_spec(name, path=None, target=None):
                        return PathFinder.find_spec(name, ["{tmp_path}/checkout"]) if name == "project" else None

                sys.meta_path.append(EditableFinder)
            """
        },
    )


def test_library_objects_are_shared_not_copied(run_program):
    run_program(
        """
        import os, sys, zoo
        from os import environ
        from sys import path
        from zoo import MODELS, options
        MODELS["script"] = 1
        options.width = 16

        def train(config):
            environ["TRIAL_VARIABLE"] = "set"
            MODELS["trial"] = 2
            return os.getenv("TRIAL_VARIABLE"), path is sys.path, zoo.MODELS, options is zoo.options, options.width

        compare(train, ("set", True, {"script": 1, "trial": 2}, True, 16))
        """,
        env={"PYTHONPATH": "site-packages"},
        **{"site-packages__zoo": "class Options: width = 8\noptions, MODELS = Options(), {}"},
    )


# The script


def test_argparse_arguments(run_program):
    run_program(
        """
        import argparse, pathlib, sys, options
        parser = argparse.ArgumentParser()
        parser.add_argument("--epochs", type=int)
        parser.add_argument("--data", type=pathlib.Path)

        def train(config):
            return args.epochs, options.args.data.name, options.args is args, sys.argv[1]

        if __name__ == "__main__":
            args = options.args = parser.parse_args()
            compare(train, (7, "rows.csv", True, "--epochs=7"))
        """,
        "--epochs=7",
        "--data=data/rows.csv",
        options="args = None",
    )


def test_script_names_looked_up_by_name(run_program):
    run_program("""
        import dataclasses, pickle, sys, typing
        THRESHOLD, TABLE = 0.5, list(range(100_000))

        class Net:
            def size(self):
                return len(TABLE)

        @dataclasses.dataclass
        class Options:
            net: "Net"

        PICKLED = pickle.dumps(Net())

        def train(config):
            name = config["model"]
            classes = [globals()[name], eval(name), getattr(sys.modules[__name__], name), type(pickle.loads(PICKLED))]
            classes.append(typing.get_type_hints(Options)["net"])
            return len(set(classes)), classes[0]().size(), globals()["THRESH" + config["suffix"]]

        compare(train, (1, 100_000, 0.5), {"model": "Net", "suffix": "OLD"})
    """)


def test_definitions_in_config_are_the_scripts_own(run_program):
    run_program("""
        import enum, pickle
        call_count, TABLE = 0, list(range(100_000))
        Mode = enum.Enum("Mode", "FAST SLOW")

        def relu():
            global call_count
            call_count += 1

        class Net:
            def size(self):
                relu()
                return len(TABLE)

        def train(config):
            config["activation"]()
            size = config["model"]().size()
            is_same = pickle.loads(pickle.dumps(config["activation"])) is relu
            return call_count, size, is_same, config["mode"] is Mode.SLOW

        compare(train, (2, 100_000, True, True), {"activation": relu, "model": Net, "mode": Mode.SLOW})
    """)


def test_unused_large_and_unpicklable_globals_are_never_serialized(run_program):
    run_program(
        """
        import socket, threading, data

        class Large(data.Large): ...

        LOCK, SOCKET, ROWS, LARGE = threading.Lock(), socket.socket(), (row for row in [1]), Large()
        log_file = open("log.txt", "w")
        compare(lambda config: data.WIDTH, 8)
        assert not data.pickled
        """,
        data="""
            WIDTH, pickled = 8, []

            class Large:
                def __init__(self):
                    self.content = bytes(10_000_000)
                def __reduce__(self):
                    pickled.append(True)
                    return Large, ()

            LARGE = Large()
        """,
    )


@require_modules("pydantic", "attrs")
def test_pydantic_and_attrs_configs(run_program):
    run_program(
        """
        import attrs, pydantic, settings
        settings.options.lr = 0.5

        class Options(pydantic.BaseModel):
            width: int = 8
            base: settings.Options = settings.options

        @attrs.define
        class Limits:
            epochs: int = 3

        def train(config):
            return Options(width="16").model_dump(), attrs.asdict(Limits()), settings.options.lr

        compare(train, ({"width": 16, "base": {"lr": 0.5}}, {"epochs": 3}, 0.5))
        """,
        settings="""
            import pydantic

            class Options(pydantic.BaseModel):
                lr: float = 0.1

            options = Options()
        """,
    )


def test_seeded_generators_and_imported_random_functions(run_program):
    run_program(
        """
        import random, numpy as np, utils
        from random import gauss
        from numpy.random import rand
        generator = np.random.default_rng(0x87351080E25CB0FAD77A44A3BE03B491)
        utils.generator.seed(5)
        utils.numpy_generator.random()

        def train(config):
            random.seed(1)
            np.random.seed(1)
            return gauss(), rand(), generator.random(), utils.generator.random(), utils.numpy_generator.random()

        expected = random.Random(1).gauss(), np.random.RandomState(1).rand()
        expected += np.random.default_rng(0x87351080E25CB0FAD77A44A3BE03B491).random(), random.Random(5).random()
        compare(train, (*expected, np.random.default_rng(0).random(2)[1]))
        """,
        utils="import random, numpy\ngenerator, numpy_generator = random.Random(), numpy.random.default_rng(0)",
    )


@pytest.mark.skipif(sys.version_info < (3, 15), reason="requires Python 3.15")
def test_lazy_imports_and_sentinels(run_program):
    run_program(
        """
        import sys, helpers
        lazy import wave
        lazy from fractions import Fraction
        AUTO = sentinel("AUTO")
        helpers.WIDTH = AUTO

        def train(config):
            is_auto = config["width"] is AUTO is helpers.WIDTH
            return is_auto, float(Fraction(1, 2)), helpers.mean([1, 3]), "wave" in sys.modules

        compare(train, (True, 0.5, 2, False), {"width": AUTO})
        """,
        helpers="lazy from statistics import mean\nlazy import wave\nWIDTH = 8",
    )


# The standard library's settings


def test_logging_levels_formats_and_files(run_program, tmp_path):
    process = run_program("""
        import logging

        class Prefixed(logging.Formatter):
            def format(self, record):
                return "custom " + super().format(record)

        logging.basicConfig(level=logging.INFO, format="%(levelname)s|%(message)s")
        handler = logging.FileHandler("train.log", mode="w")
        handler.setFormatter(Prefixed("%(name)s %(message)s"))
        log = logging.getLogger(__name__)
        log.addHandler(handler)
        log.info("script")
        logging.getLogger("asyncio").setLevel(logging.ERROR)

        def train(config):
            import asyncio
            log.debug("hidden")
            log.info("epoch")
            return log.getEffectiveLevel(), logging.getLogger("asyncio").level, len(logging.root.handlers)

        compare(train, (logging.INFO, logging.ERROR, 1))
    """)
    assert (tmp_path / "train.log").read_text().splitlines() == [
        "custom __main__ script",
        *["custom __main__ epoch"] * 4,
    ]
    assert "INFO|epoch" in process.stderr


def test_logging_configured_at_import_is_not_duplicated(run_program, tmp_path):
    run_program(
        """
        import logging, logs
        logs.log.setLevel(logging.DEBUG)
        compare(lambda config: (logs.log.debug("epoch"), len(logs.log.handlers)), (None, 1))
        """,
        logs="import logging\nlog = logging.getLogger('app')\nlog.addHandler(logging.FileHandler('app.log'))",
    )
    assert (tmp_path / "app.log").read_text().split() == ["epoch"] * 4


def test_warning_filters(run_program):
    run_program("""
        import warnings

        class DivergenceWarning(UserWarning): ...

        warnings.simplefilter("error", UserWarning)
        warnings.filterwarnings("ignore", "harmless")
        warnings.simplefilter("ignore", DivergenceWarning)

        def is_raised(*arguments):
            try:
                warnings.warn(*arguments)
            except Warning:
                return True
            return False

        compare(lambda _: [is_raised("x"), is_raised("harmless"), is_raised("x", DivergenceWarning)], [1, 0, 0])
    """)


def test_interpreter_decimal_and_csv_limits(run_program):
    run_program("""
        import csv, decimal, sys
        sys.setrecursionlimit(5000)
        decimal.getcontext().prec = 3
        csv.field_size_limit(10**6)

        def train(config):
            return sys.getrecursionlimit(), str(decimal.Decimal(1) / 3), csv.field_size_limit()

        compare(train, (5000, "0.333", 10**6))
    """)


def test_assigned_library_attributes_and_patches(run_program):
    run_program(
        """
        import fractions, functools, statistics, patches
        from json import JSONEncoder
        original_mean = statistics.mean

        @functools.wraps(original_mean)
        def rounded_mean(values):
            return round(original_mean(values))

        statistics.mean = rounded_mean
        JSONEncoder.default = lambda self, value: "custom"
        fractions.Fraction.LABEL = "added"
        patches.apply_patches()

        def never_called():
            JSONEncoder.key_separator = "="

        def train(config):
            import json, ssl
            is_unverified = ssl._create_default_https_context is ssl._create_unverified_context
            return statistics.mean([1.1, 1.2]), json.dumps({"a": {1}}), fractions.Fraction.LABEL, is_unverified

        compare(train, (1, '{"a": "custom"}', "added", True))
        """,
        patches="""
            def apply_patches():
                import ssl
                ssl._create_default_https_context = ssl._create_unverified_context
        """,
    )


def test_setup_hook_covers_other_settings(run_program):
    run_program("""
        import socket, runtime

        def configure():
            socket.setdefaulttimeout(12.0)

        configure()
        runtime.init(runtime_env={"worker_process_setup_hook": configure})
        compare(lambda config: socket.getdefaulttimeout(), 12.0)
    """)


@pytest.mark.parametrize("start_method", ["fork", "spawn", "forkserver"])
def test_pools_run_script_definitions(run_program, start_method):
    run_program(
        """
        import dataclasses, multiprocessing, sys, settings
        from concurrent.futures import ProcessPoolExecutor
        OFFSETS, TABLE = list(range(100_000)), list(range(100_000))
        settings.SCALE = 10

        @dataclasses.dataclass
        class Score:
            value: int

        def compute_score(index):
            return Score(settings.SCALE * OFFSETS[index])

        def look_up(index):
            return TABLE[index]

        def train(config):
            with multiprocessing.Pool(1) as pool, ProcessPoolExecutor(1) as executor:
                scores = pool.map(compute_score, [1, 2])
                return multiprocessing.get_start_method(), scores, executor.submit(config["function"], 7).result()

        if __name__ == "__main__":
            multiprocessing.set_start_method(sys.argv[1])
            compare(train, (sys.argv[1], [Score(10), Score(20)], 7), {"function": look_up}, is_quick=False)
        """,
        start_method,
        settings="SCALE = 1",
    )


# Libraries


@require_modules("absl")
def test_absl_flags(run_program):
    run_program(
        """
        from absl import app, flags
        import model
        EPOCHS = flags.DEFINE_integer("epochs", 1, "")

        def train(config):
            return EPOCHS.value, flags.FLAGS.epochs, model.FLAGS.layers, model.FLAGS["layers"].present

        app.run(lambda _: compare(train, (7, 7, ["a", "b"], 1)))
        """,
        "--epochs=7",
        "--layers=a,b",
        model="from absl import flags\nFLAGS = flags.FLAGS\nflags.DEFINE_list('layers', [], '')",
    )


@require_modules("hydra")
def test_hydra_application_with_resolver(run_program, tmp_path):
    (tmp_path / "config.yaml").write_text(
        "lr: 0.1\nsteps: ${double:4}\nmodel: {_target_: __main__.Net, width: 8}\n"
    )
    run_program("""
        import hydra
        from hydra.core.hydra_config import HydraConfig
        from omegaconf import OmegaConf
        OmegaConf.register_new_resolver("double", lambda value: 2 * value)

        class Net:
            def __init__(self, width):
                self.width = width

        def main(options):
            def train(config):
                width = hydra.utils.instantiate(options.model).width
                return options.lr, options.steps, width, HydraConfig.get().job.name

            compare(train, (0.5, 8, 8, "search"))

        with hydra.initialize(config_path=".", job_name="search", version_base=None):
            options = hydra.compose("config", ["lr=0.5"], return_hydra_config=True)
            HydraConfig.instance().set_config(options)
            main(options)
    """)


def test_numpy_and_pandas_options(run_program):
    run_program("""
        import numpy as np, pandas as pd
        np.seterr(divide="raise")
        np.set_printoptions(precision=2)
        pd.set_option("display.max_rows", 4)
        pd.options.display.float_format = "{:.1f}".format

        def train(config):
            return np.geterr()["divide"], str(np.array([1 / 3])), pd.options.display.max_rows, str(pd.Series([1 / 3]))

        compare(train, ("raise", "[0.33]", 4, "0   0.3\\ndtype: float64"))
    """)


@require_modules("sklearn", "scipy")
def test_scikit_learn_options_and_scipy_distributions(run_program):
    run_program("""
        import numpy as np, scipy.stats, sklearn
        from scipy.stats import norm
        sklearn.set_config(assume_finite=True, transform_output="pandas")
        prior = scipy.stats.uniform(0, 1)

        def train(config):
            np.random.seed(1)
            options = sklearn.get_config()
            return options["assume_finite"], options["transform_output"], prior.rvs(), norm.rvs()

        generator = np.random.RandomState(1)
        compare(train, (True, "pandas", generator.uniform(), generator.standard_normal()))
    """)


@require_modules("matplotlib")
def test_matplotlib_parameters(run_program):
    run_program("""
        import matplotlib
        from matplotlib import rcParams
        rcParams["figure.dpi"] = 37
        compare(lambda config: (matplotlib.rcParams["figure.dpi"], rcParams is matplotlib.rcParams), (37, True))
    """)


@require_modules("jax")
def test_jax_options(run_program):
    run_program("""
        import jax
        jax.config.update("jax_enable_x64", True)
        double = jax.jit(lambda x: 2 * x)
        compare(lambda config: str(double(jax.numpy.ones(1)).dtype), "float64", is_quick=False)
    """)


@require_modules("torch", "keras")
def test_torch_and_keras_programs(run_program):
    """One script for all of them, since each process that imports these libraries takes seconds."""
    run_program(
        """
        import os
        import keras, torch, data
        from torch.utils.data import DataLoader, Dataset

        class Rows(Dataset):
            def __len__(self):
                return 4
            def __getitem__(self, index):
                return data.FEATURES[index, 0]

        class Batches(keras.utils.PyDataset):
            num_batches = 2
            def __getitem__(self, index):
                return data.FEATURES[index : index + 1].numpy()

        @keras.saving.register_keras_serializable()
        class Doubling(keras.layers.Layer):
            def call(self, x):
                return 2 * x

        @torch.compile(backend="eager", fullgraph=True)
        def double(x):
            return 2 * x

        def load_rows(start_method):
            loader = DataLoader(Rows(), batch_size=2, num_workers=1, multiprocessing_context=start_method)
            return [torch.cat(list(loader)).tolist() for _ in range(2)]

        def use_libraries(config):
            path = f"model{os.getpid()}.keras"
            keras.Sequential([keras.Input((1,)), Doubling()]).save(path)
            model = keras.saving.load_model(path)
            batches = Batches(workers=2, use_multiprocessing=True)
            return {
                "rows": [load_rows(start_method) for start_method in (None, "fork")],
                "layer": type(model.layers[0]) is Doubling,
                "batches": keras.Sequential([Doubling()]).predict(batches, verbose=0).shape,
                "compiled": double(torch.ones(1)).item(),
            }

        def read_settings(config):
            return (
                torch.zeros(1).dtype,
                torch.ones(1).device.type,
                torch.get_float32_matmul_precision(),
                torch.backends.cudnn.benchmark,
                torch.backends.cudnn.allow_tf32,
                torch.is_deterministic_algorithms_warn_only_enabled(),
                torch.backends.cuda.flash_sdp_enabled(),
                torch.is_anomaly_enabled(),
                torch._dynamo.config.recompile_limit,
                keras.config.floatx(),
                keras.config.dtype_policy().name,
                keras.config.image_data_format(),
            )

        if __name__ == "__main__":
            rows = [[[0.0, 2.0, 4.0, 6.0]] * 2] * 2
            compare(use_libraries, {"rows": rows, "layer": True, "batches": (2, 2), "compiled": 2}, is_quick=False)
            torch.set_default_dtype(torch.float64)
            torch.set_default_device("meta")
            torch.set_float32_matmul_precision("high")
            torch.backends.cudnn.benchmark = True
            torch.backends.cudnn.allow_tf32 = False
            torch.use_deterministic_algorithms(True, warn_only=True)
            torch.backends.cuda.enable_flash_sdp(False)
            torch.set_anomaly_enabled(True)
            torch._dynamo.config.recompile_limit = 64
            keras.config.set_floatx("float64")
            keras.mixed_precision.set_global_policy("mixed_bfloat16")
            keras.config.set_image_data_format("channels_first")
            torch_settings = torch.float64, "meta", "high", True, False, True, False, True, 64
            compare(read_settings, (*torch_settings, "float64", "mixed_bfloat16", "channels_first"))
        """,
        data="import torch\nFEATURES = torch.arange(8.0).reshape(4, 2)",
    )
