"""Each module here that has a list `TABLES` is a suite.

A suite imports its peers inside the functions that use them, so that a missing one costs only its own cells.
"""
