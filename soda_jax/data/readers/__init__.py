"""Readers for interaction logs and catalogues; the only package that imports DuckDB."""
