"""Generative recommendation with semantic IDs, on JAX."""

# Lazy, so that `--help` imports no JAX and `train` no DuckDB.
lazy from soda_jax.config.gin_loader import load_recipe
lazy from soda_jax.config.recipe import Recipe
lazy from soda_jax.data.batches import Batch
lazy from soda_jax.data.columns import Columns
lazy from soda_jax.data.readers.prepare import prepare
lazy from soda_jax.errors import SodaError
lazy from soda_jax.evaluation.evaluate import evaluate
lazy from soda_jax.evaluation.predictions import write_histories
lazy from soda_jax.inference.history import History
lazy from soda_jax.inference.options import Options
lazy from soda_jax.inference.parquet_output import write_recommendations
lazy from soda_jax.inference.recommender import Recommender
lazy from soda_jax.inference.results import Explanation, Recommendations
lazy from soda_jax.kernels.dropout import Dropout
lazy from soda_jax.models.backbone import Backbone, BackboneConfig, DecodedTargets
lazy from soda_jax.models.catalogue import Catalogue, CatalogueSizes
lazy from soda_jax.report.page import write_report
lazy from soda_jax.runtime.allocator import tune_allocator
lazy from soda_jax.runtime.cluster import join_cluster
lazy from soda_jax.serving.app import serve
lazy from soda_jax.tokenization.tokenizer import (
    Quantization,
    Tokenizer,
    TokenizerConfig,
    TokenizerInputs,
)
lazy from soda_jax.workflows.add_items import add_items
lazy from soda_jax.workflows.compare import compare
lazy from soda_jax.workflows.export import export
lazy from soda_jax.workflows.fit import fit
lazy from soda_jax.workflows.tokenize import semantic_ids, tokenize
lazy from soda_jax.workflows.train import train
lazy from soda_jax.workflows.update import rollback, update

__all__ = [
    "Backbone",
    "BackboneConfig",
    "Batch",
    "Catalogue",
    "CatalogueSizes",
    "Columns",
    "DecodedTargets",
    "Dropout",
    "Explanation",
    "History",
    "Options",
    "Quantization",
    "Recipe",
    "Recommendations",
    "Recommender",
    "SodaError",
    "Tokenizer",
    "TokenizerConfig",
    "TokenizerInputs",
    "add_items",
    "compare",
    "evaluate",
    "export",
    "fit",
    "join_cluster",
    "load_recipe",
    "prepare",
    "rollback",
    "semantic_ids",
    "serve",
    "tokenize",
    "train",
    "tune_allocator",
    "update",
    "write_histories",
    "write_recommendations",
    "write_report",
]
