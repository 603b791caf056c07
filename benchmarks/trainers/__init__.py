"""The same training workloads in each library.

Each `with_*.training(stack, workload, ...)` gives a function that trains a little more and returns its steps.
What it opens is closed with `stack`. `entry` runs it in the benchmark's process, and `isolated` in another.
"""
