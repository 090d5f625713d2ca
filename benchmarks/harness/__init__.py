"""What the benchmarks share.

Scripts import everything but the standard library lazily. The allocator is then tuned before any
thread starts, and a spawned process, which imports the script again, loads only what it calls.
"""
