import argparse
import builtins
import collections
import dataclasses
import enum
import functools
import logging
import math
import random
import sys
import types

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import searchers
from searchers import Search, describe, difference


def suggest_config(space):
    return Search(space).suggest("a").config


@pytest.mark.parametrize(
    ("domain", "members"),
    [
        (searchers.randint(0, 3), [0, 1, 2]),
        (searchers.randint(0, 2e0), [0, 1]),
        (searchers.lograndint(1, 5), [1, 2, 3, 4]),
        (searchers.qrandint(0, 2), [0, 1, 2]),
        (searchers.qrandint(-7, 7, 3), [-6, -3, 0, 3, 6]),
        (searchers.qlograndint(1, 3), [1, 2, 3]),
        (searchers.qlograndint(1, 8, 2), [2, 4, 6, 8]),
        (searchers.quniform(3.2, 4.0, 0.2), [3.2, 3.4, 3.6, 3.8, 4.0]),
        (searchers.qloguniform(1e-4, 3e-4, 5e-5), [1e-4, 1.5e-4, 2e-4, 2.5e-4, 3e-4]),
        (searchers.uniform(2, 2), [2.0]),
        (searchers.choice({"b", "a"}), ["a", "b"]),
        (searchers.choice(n for n in (1, 2)), [1, 2]),
        (searchers.choice([searchers.choice([1, 2]), searchers.randint(5, 6)]), [1, 2, 5]),
    ],
)
def test_finite_domains_sample_exactly_their_members(domain, members):
    assert set(map(repr, domain.sample(size=500, random_state=0))) == set(map(repr, members))


def test_continuous_domains_follow_their_distributions():
    def draw_samples(domain):
        return np.array(domain.sample(size=4000, random_state=np.random.RandomState(0)))

    assert draw_samples(searchers.uniform(-4, 2)).mean() == pytest.approx(-1, abs=0.1)
    assert np.log10(draw_samples(searchers.loguniform(1e-6, 1))).mean() == pytest.approx(-3, abs=0.1)
    assert np.median(draw_samples(searchers.lograndint(1, 10_000))) == pytest.approx(100, rel=0.25)
    normal = draw_samples(searchers.randn(10, 2))
    assert (normal.mean(), normal.std()) == pytest.approx((10, 2), abs=0.1)
    assert all(value == round(value, 1) for value in draw_samples(searchers.qrandn(0, 1, 0.1)).tolist())


@given(st.integers(-(10**20), 10**20), st.integers(0, 50), st.integers(1, 7), st.integers())
def test_round_to_member_returns_closest_member(lower, steps, q, value):
    domain = searchers.qrandint(lower * q, (lower + steps) * q, q)
    members = range(lower * q, (lower + steps) * q + 1, q)
    assert abs(domain.round_to_member(value) - value) == min(abs(member - value) for member in members)


@pytest.mark.parametrize(
    ("create_domain", "message"),
    [
        (lambda: searchers.uniform(1, 0), r"uniform\(1, 0\).*lower <= upper"),
        (lambda: searchers.loguniform(0, 1), "above 0"),
        (lambda: searchers.loguniform("1e-4", 1), "'1e-4' is a str"),
        (lambda: searchers.uniform(0, math.inf), "finite"),
        (lambda: searchers.quniform(0.1, 1, 0.25), "multiples"),
        (lambda: searchers.quniform(0, 1, 0), "step"),
        (lambda: searchers.randint(3, 3), "excluded"),
        (lambda: searchers.randint(0, 0.5), "integers"),
        (lambda: searchers.qrandint(1, 2, 5), "no multiple"),
        (lambda: searchers.randn(0, -1), "deviation"),
        (lambda: searchers.sample_from(3), "function"),
    ],
)
def test_invalid_domain_arguments_raise_immediately(create_domain, message):
    with pytest.raises((ValueError, TypeError), match=message):
        create_domain()


@dataclasses.dataclass
class Settings:
    lr: object


@pytest.mark.parametrize(
    "value",
    [
        searchers.grid_search([]),
        searchers.choice([]),
        searchers.grid_search("abc"),
        searchers.choice("abc"),
        searchers.grid_search(3),
        searchers.choice(searchers.grid_search([1])),
        {"grid_search": [1], "other": 2},
        searchers.uniform,
        Settings(searchers.uniform(0, 1)),
        types.MappingProxyType({"lr": searchers.uniform(0, 1)}),
        {searchers.uniform(0, 1)},
        searchers.sample_from(lambda config: config["typo"]),
        searchers.sample_from(lambda config: config["net"]["bad"]),
        searchers.sample_from(lambda: searchers.grid_search([1, 2])),
        searchers.grid_search(lambda config: 3),
    ],
)
def test_malformed_space_error_names_key(value):
    with pytest.raises((ValueError, TypeError), match="'net/bad'"):
        suggest_config({"net": {"bad": value}})


@pytest.mark.parametrize(
    "space", [[1], "lr", searchers.grid_search([{"a": 1}]), searchers.choice([{"a": 1}])]
)
def test_space_must_be_mapping(space):
    with pytest.raises((ValueError, TypeError), match="search space"):
        Search(space)


def test_functions_read_other_parameters_in_any_order():
    config = suggest_config(
        {
            "sum": searchers.sample_from(
                lambda config: config["old"] + config.get("attribute") + config.get("no", 0)
            ),
            "old": searchers.sample_from(lambda spec: spec.config.net.width * 2),
            "attribute": searchers.sample_from(lambda config: config.net.half),
            "copy": searchers.sample_from(lambda config: {**config["net"], "whole": [config["net"]]}),
            "net": {
                "half": searchers.sample_from(lambda c: c["net"]["width"] // 2),
                "width": searchers.choice([8]),
            },
            "layers": [searchers.sample_from(lambda c: c["layers"][1] * 2), searchers.choice([3])],
            "domain": searchers.sample_from(lambda c: searchers.randint(c["old"], c["old"] + 1)),
            "bound": searchers.sample_from(lambda n=5: n),
            "builtin": searchers.sample_from(random.random),
        }
    )
    net = {"half": 4, "width": 8}
    assert 0 <= config.pop("builtin") < 1
    expected = {"sum": 20, "old": 16, "attribute": 4, "copy": {**net, "whole": [net]}, "net": net}
    assert config == {**expected, "layers": [6, 3], "domain": 16, "bound": 5}
    assert type(config["copy"]["whole"][0]) is dict


def test_dependency_cycle_error_lists_keys():
    with pytest.raises(ValueError, match="a -> b -> a"):
        suggest_config(
            {"a": searchers.sample_from(lambda c: c["b"]), "b": searchers.sample_from(lambda c: c["a"])}
        )


def test_constants_are_passed_unchanged():
    cyclic_list, data = [], np.zeros(5)
    cyclic_list.append(cyclic_list)
    config = suggest_config(
        {"cyclic_list": cyclic_list, "data": data, "long": list(range(1000)), "module": math}
    )
    assert config["data"] is data
    assert (config["cyclic_list"][0], config["long"][-1], config["module"]) == (cyclic_list, 999, math)


def test_enum_is_expanded_as_values():
    Color = enum.Enum("Color", "red green")
    assert Search({"color": searchers.grid_search(Color)}).total == 2


def test_difference_names_key_and_both_values():
    old = describe({"a": {"b": searchers.choice([1, 2])}, "removed": None, "same": searchers.uniform(0, 1.0)})
    new = describe({"new": "x", "same": searchers.uniform(0.0, 1), "a": {"b": searchers.choice([1, 3])}})
    assert difference(old, new) == [
        "a/b: was choice([1, 2]), now choice([1, 3])",
        "removed: removed, was None",
        "new: added, 'x'",
    ]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({"a": searchers.sample_from(lambda c: c.b * 2)}, {"a": searchers.sample_from(lambda c: c.b * 3)}),
        ({"a": searchers.grid_search([*range(500), 1])}, {"a": searchers.grid_search([*range(500), 2])}),
        ({"a": searchers.choice([Settings(1)])}, {"a": searchers.choice([Settings(2)])}),
        (
            {"a": searchers.grid_search([1]), "b": searchers.grid_search([1])},
            {"b": searchers.grid_search([1]), "a": searchers.grid_search([1])},
        ),
    ],
)
def test_difference_detects_code_length_and_order_changes(old, new):
    assert len(difference(describe(old), describe(new))) == 1


def test_description_is_process_independent_without_heavy_imports(run_script):
    source = """
        import sys
        from searchers import *
        class Model: pass
        space = {"a": choice([Model, Model(), {"x", "y"}]), "b": sample_from(lambda c: "q" in {"p", "q"})}
        search = Search({**space, "c": grid_search({"u", "v", "w"}), "d": uniform(0, 1)}, seed=1)
        config = search.suggest("t").config
        print(search.description, config["c"], config["d"])
        OptunaSearch()
        assert not {"numpy", "optuna", "runtime", "tuner"} & set(sys.modules)
    """
    assert len({run_script(source, env={"PYTHONHASHSEED": seed}).stdout for seed in "123"}) == 1


def test_difference_detects_changed_array_element():
    old, new = np.zeros(5000), np.zeros(5000)
    assert not difference(describe({"data": old}), describe({"data": new}))
    new[2500] = 1
    assert difference(describe({"data": old}), describe({"data": new}))


def test_sets_in_objects_are_described_in_sorted_order():
    options = dataclasses.make_dataclass("Options", ["drop"])
    for container_type in (options, types.SimpleNamespace):
        original, reordered, changed = (
            describe({"a": container_type(drop=drop)}) for drop in ({0, 8}, {8, 0}, {0, 9})
        )
        assert original == reordered != changed


@dataclasses.dataclass(slots=True)
class SlottedSettings:
    lr: object


@pytest.mark.parametrize("domain", [searchers.uniform(0, 1), searchers.grid_search([1, 2])])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda domain: Settings(SlottedSettings([(domain,)])),
        lambda domain: argparse.Namespace(optimizer={"lr": domain}),
        lambda domain: functools.partial(dict, lr=domain),
        lambda domain: collections.deque([0] * 500 + [domain]),
        lambda domain: collections.UserDict(section=collections.UserDict(lr=domain)),
        lambda domain: np.array([domain]),
    ],
)
def test_search_space_inside_object_raises(wrap, domain):
    with pytest.raises(TypeError, match="'options' has a search space inside"):
        Search({"options": wrap(domain)})


def test_objects_that_only_reach_a_search_space_through_code_are_constants():
    domain = searchers.uniform(0, 1)
    constant = Settings([lambda: domain, sys.modules[__name__], Settings, logging.getLogger()])
    assert suggest_config({"options": constant})["options"] is constant


def test_omegaconf_grid_is_expanded_next_to_constant_section():
    omegaconf = pytest.importorskip("omegaconf")
    space = omegaconf.OmegaConf.create({"lr": {"grid_search": [1, 2]}, "model": {"depth": 3}})
    assert Search(space).total == 2
    assert suggest_config(space) == {"lr": 1, "model": {"depth": 3}}


@pytest.mark.skipif(sys.version_info < (3, 15), reason="frozendict is new in Python 3.15")
def test_frozendict_is_searched_merged_and_described_like_dict():
    frozendict = builtins.frozendict
    section = {"depth": searchers.grid_search([1, 2]), "width": searchers.choice([8, 9])}
    space = {"net": frozendict(section), "half": searchers.sample_from(lambda config: config.net.width // 2)}
    search = Search(space, searchers.BasicVariantGenerator([{"net/width": 6}]))
    config = search.suggest("a").config
    assert (config, type(config["net"])) == ({"net": {"depth": 1, "width": 6}, "half": 3}, frozendict)
    assert search.contains_config(config)
    assert describe({"net": frozendict(section)}) == describe({"net": section})


def test_labels_identify_values_and_do_not_affect_description():
    optimizers = [object(), object()]
    activation = searchers.choice([len], labels=["length"])
    space = {
        "optimizer": searchers.grid_search(optimizers, labels=["fast", "slow"]),
        "net": searchers.choice([{"activation": activation}]),
    }
    search = Search(space)
    assert [search.get_labels(search.suggest("t").config) for _ in range(2)] == [
        {"optimizer": label, "net/activation": "length"} for label in ("fast", "slow")
    ]
    assert describe(space) == describe({**space, "optimizer": searchers.grid_search(optimizers)})


@pytest.mark.parametrize("create_domain", [searchers.choice, searchers.grid_search])
@pytest.mark.parametrize("labels", [["a"], ["a", "a"], "ab", [1, 2], {"a", "b"}])
def test_invalid_labels_raise(create_domain, labels):
    with pytest.raises((TypeError, ValueError), match="labels"):
        Search({"x": create_domain([1, 2], labels=labels)})


def test_domains_expose_samplers_as_on_ray():
    sample = searchers.sample
    assert (
        type(searchers.choice([1]).sampler) is type(searchers.randint(0, 2).get_sampler()) is sample.Uniform
    )
    assert type(searchers.lograndint(1, 9).sampler) is sample.LogUniform
    assert searchers.qloguniform(1, 8, 1).sampler == sample.Quantized(sample.LogUniform(), 1)
    assert searchers.qrandint(0, 4).sampler.get_sampler() == sample.Uniform()
    normal = searchers.randn(1, 2)
    assert isinstance(normal, sample.Float) and (normal.sampler.mean, normal.sampler.sd) == (1, 2)
