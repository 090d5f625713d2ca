"""The comparison of the papers' methods in docs/accuracy.md. `launch/results.sh` runs it."""
