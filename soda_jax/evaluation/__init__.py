"""Ranking metrics, baselines and statistics."""
