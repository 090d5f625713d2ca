"""The run directory: its manifest, model files, metrics log and format migrations."""
