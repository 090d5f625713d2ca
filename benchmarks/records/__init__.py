"""The default recipe's accuracy in docs/accuracy.md. `launch/records.sh` runs it."""
