"""Complete jobs, each one call from Python and one command."""
