"""The `soda-jax` command: flags, process-wide settings and terminal output."""
