"""The library is a guest in its host program. tests/runtime/test_allocator.py covers malloc."""

import json
import subprocess
import sys

from builders import TINY_GIN

HOST_PROGRAM = """
import gc, json, logging, os, signal, sys, warnings

# What the dependencies do when they are imported is not this library's doing.
import flax.nnx, gin, jax, optax, orbax.checkpoint, pyarrow.parquet, scipy.stats, tensorboardX
import huggingface_hub.errors, matplotlib.figure, scipy.optimize, tokenizers

@gin.configurable
def get_host_value(value=None):
    return value

def get_state():
    loggers = logging.root, logging.getLogger("absl"), logging.getLogger("soda_jax")
    return {
        "gin": [gin.config_str(), get_host_value(), len(gin.config._REGISTRY)],
        "loggers": [[logger.level, len(logger.handlers), logger.propagate] for logger in loggers],
        "hooks": repr([warnings.showwarning, sys.excepthook, signal.getsignal(signal.SIGTERM)]),
        "warnings": repr(warnings.filters),
        "jax": repr(jax.config.values),
        "environment": dict(os.environ),
        "gc": gc.get_freeze_count(),
        "path": list(sys.path),
    }

gin.parse_config(["EPOCHS = 7", "get_host_value.value = %EPOCHS"])
jax.devices()
before = get_state()

import soda_jax

data, run, *gin_files = sys.argv[1:]
soda_jax.train(data, run, soda_jax.load_recipe(*gin_files, EPOCHS=1, TOKENIZER_EPOCHS=1))
soda_jax.Recommender(run).recommend([["P001"]])
print(json.dumps([before, get_state()]))
"""


def test_library_calls_change_no_process_state_and_print_nothing(shop_data, tmp_path):
    (tmp_path / "short.gin").write_text("Recipe.validation_users = 0\n")
    arguments = (
        shop_data,
        tmp_path / "run",
        "tiger.gin",
        "one_pass.gin",
        TINY_GIN,
        tmp_path / "short.gin",
    )
    result = subprocess.run(
        [sys.executable, "-c", HOST_PROGRAM, *arguments], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    before, after = json.loads(result.stdout)
    assert after == before
    assert "Training" not in result.stderr
