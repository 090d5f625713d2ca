"""Datasets, splits, sequence packing and batches."""
