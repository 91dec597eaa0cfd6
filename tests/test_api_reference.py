"""Every public name and method has a docstring, and appears in the generated reference."""

import ast
import dataclasses
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import pytest

import runtime
import tuner

ROOT = Path(__file__).parents[1]
REFERENCE = "\n".join(path.read_text() for path in sorted((ROOT / "docs/reference").glob("*.md")))
# The `members` option of each directive, which is empty if all members are shown.
DIRECTIVES = dict(re.findall(r"^::: (\S+)(?:\n +options:\n +members: (.*))?", REFERENCE, re.MULTILINE))
MODULE_NAMES = """
    runtime runtime.actor runtime.exceptions runtime.files runtime.util runtime.util.queue
    searchers searchers.policy searchers.sample tuner tuner.air tuner.air.session tuner.logger tuner.schedulers
    tuner.stopper tuner.train tuner.utils
""".split()  # noqa: SIM905
# Parsed instead of imported, since their libraries are optional and slow to import.
LIBRARIES = ["keras", "lightgbm", "pytorch_lightning", "transformers", "xgboost"]
INTEGRATIONS = ["tuner.search_cv", *(f"tuner.integration.{library}" for library in LIBRARIES)]


def get_public_names(module):
    defined_names = [
        name for name, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__
    ]
    return [name for name in getattr(module, "__all__", defined_names) if not name.startswith("_")]


def find_undocumented_members(owner):
    return [
        name
        for name, member in vars(owner).items()
        if not name.startswith("_")
        and (inspect.isroutine(member) or isinstance(member, property))
        and not inspect.getdoc(getattr(owner, name))
    ]


@pytest.mark.parametrize("module_name", MODULE_NAMES)
def test_public_names_have_docstrings_and_reference_entries(module_name):
    module = importlib.import_module(module_name)
    listed_values = [
        pkgutil.resolve_name(path)
        for path in DIRECTIVES
        if not path.startswith(("tuner.integration", "tuner.search_cv"))
    ]
    for name in get_public_names(module):
        value = getattr(module, name)
        if inspect.ismodule(value):
            assert value.__name__ in MODULE_NAMES or value in (tuner.search, runtime.cloudpickle), name
        elif not callable(value) or value.__module__ in ("queue", "_queue"):
            assert f"`{name}`" in REFERENCE, f"Mention {name} in docs/reference."
        else:
            assert value in listed_values, f"Add `::: {module_name}.{name}` to docs/reference."
            assert value.__doc__, f"{name} has no docstring."
            assert not inspect.isclass(value) or find_undocumented_members(value) == []


@pytest.mark.parametrize("module_name", INTEGRATIONS)
def test_integrations_have_docstrings_and_reference_entries(module_name):
    tree = ast.parse((ROOT / f"{module_name.replace('.', '/')}.py").read_text())
    [names] = [
        ast.literal_eval(node.value)
        for node in tree.body
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__"
    ]
    definitions = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    for name in names:
        if name not in definitions:  # An alias.
            assert f"`{name}`" in REFERENCE
            continue
        assert f"{module_name.replace('pytorch_', '')}.{name}" in DIRECTIVES
        methods = [node for node in definitions[name].body if isinstance(node, ast.FunctionDef)]
        for node in [definitions[name], *methods]:
            assert node.name.startswith("_") or ast.get_docstring(node), f"{node.name} has no docstring."


@pytest.mark.parametrize(
    "path",
    [
        *(f"tuner.{name}" for name in ("Tuner", "ResultGrid", "Result", "ExperimentAnalysis", "Checkpoint")),
        *(f"tuner.{name}" for name in ("Trainable", "TuneContext", "Callback", "schedulers.TrialScheduler")),
        *(f"runtime.{name}" for name in ("RuntimeContext", "util.ActorPool", "util.queue.Queue")),
        *("searchers.Searcher", "searchers.policy.Policy"),
    ],
)
def test_reference_shows_all_methods_of_classes_that_users_call(path):
    assert DIRECTIVES[path] == ""


@pytest.mark.parametrize("name", ["TuneConfig", "RunConfig", "CheckpointConfig", "FailureConfig"])
def test_docstring_describes_every_option(name):
    option_class = getattr(tuner, name)
    described_names = re.findall(r"^    (\w+): ", inspect.getdoc(option_class), re.MULTILINE)
    assert described_names == [field.name for field in dataclasses.fields(option_class)]


@pytest.mark.parametrize("target", [lambda: None, type("Actor", (), {})], ids=["task", "actor"])
def test_guide_lists_every_option_of_remote(target):
    with pytest.raises(ValueError, match="The options are") as error:
        runtime.remote(unknown=1)(target)
    table = (ROOT / "docs/tasks-and-actors.md").read_text().partition("## Options of tasks and actors")[2]
    options = re.findall(r"\w+", str(error.value).partition("The options are")[2])
    assert [option for option in options if f"`{option}`" not in table] == []
