"""The GPU measurements of `launch/gpu.sh`. A part is a list of tasks, each in its own process."""
