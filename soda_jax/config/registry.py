"""Finds config classes by name, and converts configs to and from JSON.

Defining a subclass registers it. A lookup imports nothing, so a run directory cannot run code.
"""

import dataclasses
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import numpy as np

from soda_jax.config.fields import get_setting_fields, get_setting_values, is_config
from soda_jax.config.recipe import Collaborative, Recipe
from soda_jax.config.schedule import Distillation, Phase, Pretraining, Stage
from soda_jax.embeddings.vector_config import VectorConfig
from soda_jax.errors import SodaError, get_first_line, require
from soda_jax.layers.t5 import T5Config
from soda_jax.models import bert4rec, gru4rec, parallel  # noqa: F401
from soda_jax.models.backbone import BackboneConfig
from soda_jax.objectives import cloze, etegrec, item_softmax, letter, soda, soft_codes  # noqa: F401
from soda_jax.objectives.forward import Loss
from soda_jax.optimizers import adafactor, adagrad  # noqa: F401
from soda_jax.optimizers.base import Optimizer
from soda_jax.retrieval import (  # noqa: F401
    data_scorers,
    model_scorers,
    position_scorers,
    time_scorers,
)
from soda_jax.retrieval.scorers import Scorer
from soda_jax.tokenization import imported_ids, lsh, product_quantizer, random_ids  # noqa: F401
from soda_jax.tokenization.tokenizer import TokenizerConfig

BUILT_IN_MODULE = "soda_jax"
_PROTOCOLS = TokenizerConfig, BackboneConfig, Loss, Scorer, Optimizer
_PLAIN_CONFIGS = (
    *(Recipe, Collaborative, Pretraining, Stage, Phase, Distillation),
    *(VectorConfig, T5Config),
)

# `module` is None where it is unknown, as in a notebook.
ConfigRecord = TypedDict(
    "ConfigRecord",
    {
        "class": str,
        "module": str | None,
        "settings": dict[str, Any],
        "weights": NotRequired[dict[str, float]],
    },
)


def get_module_name(cls: type) -> str | None:
    """Return what to import for `cls`. Built-in classes share one name, so that they can move."""
    if cls.__module__.partition(".")[0] == BUILT_IN_MODULE:
        return BUILT_IN_MODULE
    if cls.__module__ != "__main__":
        return cls.__module__
    main = sys.modules["__main__"]
    if main.__spec__:
        return main.__spec__.name
    return Path(path).stem if (path := getattr(main, "__file__", None)) else None


def is_built_in(cls: type) -> bool:
    return get_module_name(cls) == BUILT_IN_MODULE


def _iterate_subclasses(base: type) -> Iterator[type]:
    cls: type
    for cls in base.__subclasses__():
        # `gin.register` makes a wrapper subclass with the name of its base.
        if (cls.__module__, cls.__qualname__) != (base.__module__, base.__qualname__):
            yield cls
        yield from _iterate_subclasses(cls)


def list_classes() -> list[type]:
    """Return every config class. Of several definitions in one module, the current one counts."""
    classes = {(cls.__module__, cls.__name__): cls for cls in _PLAIN_CONFIGS}
    for base in (*_PROTOCOLS, *_PLAIN_CONFIGS):
        for cls in _iterate_subclasses(base):
            key = cls.__module__, cls.__name__
            if key not in classes or classes[key] is not _get_module_attribute(*key):
                classes[key] = cls  # type: ignore[assignment]
    return list(classes.values())


def _get_module_attribute(module: str, name: str) -> Any:
    return getattr(sys.modules.get(module), name, None)


def find_class(name: str, module: str | None = None) -> type | None:
    """Return the class `name` of `module`, or of any module if that is None.

    Raises:
        SodaError: If several modules define `name`.
    """
    matches = [
        cls
        for cls in list_classes()
        if cls.__name__ == name and module in (None, get_module_name(cls), cls.__module__)
    ]
    require(
        len(matches) <= 1,
        f"{name} is defined in {' and '.join(str(get_module_name(cls)) for cls in matches)}; "
        "rename one of the classes.",
    )
    return matches[0] if matches else None


def format_import_remedy(name: str, module: str | None) -> str:
    if module is None:
        return f"{name} is not defined; `import` the module that defines it."
    if module in sys.modules:
        return f"The module {module} does not define {name}; restore that class."
    return f"{name} is in the module {module}, which is not loaded; add `import` {module}."


def serialize_config(config: Any) -> ConfigRecord:
    def serialize_value(value: Any) -> Any:
        if is_config(value):
            return serialize_config(value)
        if isinstance(value, tuple):
            return [serialize_value(element) for element in value]
        value = value.item() if isinstance(value, np.generic) else value
        require(
            value is None or isinstance(value, str | int | float),
            f"{type(config).__name__} has the setting {value!r}, which a run cannot store; use "
            "numbers, strings, booleans, None, tuples and frozen dataclasses.",
        )
        return value

    cls, values = type(config), get_setting_values(config)
    settings = {name: serialize_value(value) for name, value in values.items()}
    return {"class": cls.__name__, "module": get_module_name(cls), "settings": settings}


def deserialize_config[Config](record: ConfigRecord, base: type[Config]) -> Config:
    """Rebuild a config as exactly the recorded class.

    Raises:
        SodaError: If that class is not loaded, is no subclass of `base`, or rejects the settings.
    """
    name, module = record["class"], record["module"]
    is_base = dataclasses.is_dataclass(base) and (name, module) == (
        base.__name__,
        get_module_name(base),
    )
    cls = base if is_base else find_class(name, module)
    if cls is None or not issubclass(cls, base):
        raise SodaError(f"The run's class {format_import_remedy(name, module)}")
    annotations = {field.name: field.type for field in get_setting_fields(cls)}

    def deserialize_value(value: Any, annotation: Any) -> Any:
        if isinstance(value, list):
            return tuple(deserialize_value(element, object) for element in value)
        if isinstance(value, dict) and "class" in value:
            return deserialize_config(value, annotation if isinstance(annotation, type) else object)  # type: ignore[arg-type]
        return value

    settings = {
        field: deserialize_value(value, annotations.get(field))
        for field, value in record["settings"].items()
    }
    try:
        return cls(**settings)
    except TypeError as error:
        raise SodaError(
            f"{name} no longer accepts the run's settings ({get_first_line(error)}); "
            "restore its fields, or train again."
        ) from error
