"""Loss terms, one file a paper."""
