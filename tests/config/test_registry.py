import dataclasses
import json
import sys
import types

import gin
import pytest

from soda_jax import BackboneConfig, SodaError, TokenizerConfig
from soda_jax.config.registry import deserialize_config, find_class, serialize_config
from soda_jax.layers.t5 import T5Config
from soda_jax.models.generator_config import GeneratorConfig


@dataclasses.dataclass(frozen=True)
class NestedSettings:
    widths: tuple[int, ...] = (1, 2)


@gin.register
@dataclasses.dataclass(frozen=True)
class DerivedGeneratorConfig(GeneratorConfig):
    nested: NestedSettings = NestedSettings()
    activation: object = None


def define_module(monkeypatch, name, class_name):
    monkeypatch.setitem(sys.modules, name, module := types.ModuleType(name))
    exec(f"import soda_jax\nclass {class_name}(soda_jax.BackboneConfig): pass", vars(module))
    return getattr(module, class_name)


def test_deserialize_config_restores_a_subclass_with_nested_configs():
    config = DerivedGeneratorConfig(T5Config(width=8), nested=NestedSettings((3,)))
    record = json.loads(json.dumps(serialize_config(config)))
    restored = deserialize_config(record, BackboneConfig)
    assert type(restored) is DerivedGeneratorConfig
    assert restored == config


def test_deserialize_config_neither_imports_nor_substitutes_a_class(tmp_path, monkeypatch):
    (tmp_path / "not_loaded.py").write_text("raise AssertionError('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    record = serialize_config(GeneratorConfig()) | {"module": "not_loaded"}
    with pytest.raises(SodaError, match="`import` not_loaded"):
        deserialize_config(record, BackboneConfig)


def test_deserialize_config_rejects_a_class_of_another_protocol():
    with pytest.raises(SodaError, match="GeneratorConfig"):
        deserialize_config(serialize_config(GeneratorConfig()), TokenizerConfig)


def test_deserialize_config_rejects_a_field_that_was_removed():
    record = serialize_config(GeneratorConfig())
    record["settings"]["removed"] = 1
    with pytest.raises(SodaError, match="no longer accepts"):
        deserialize_config(record, BackboneConfig)


def test_serialize_config_rejects_a_function():
    with pytest.raises(SodaError, match="cannot store"):
        serialize_config(DerivedGeneratorConfig(activation=abs))


def test_find_class_needs_the_module_for_a_duplicate_name(monkeypatch):
    first, second = (define_module(monkeypatch, name, "Duplicate") for name in ("first", "second"))
    assert (find_class("Duplicate", "first"), find_class("Duplicate", "second")) == (first, second)
    with pytest.raises(SodaError, match="first and second"):
        find_class("Duplicate")


def test_find_class_returns_the_current_definition(monkeypatch):
    definitions = [define_module(monkeypatch, "notebook", "Redefined") for _ in range(2)]
    assert find_class("Redefined") is definitions[-1]
