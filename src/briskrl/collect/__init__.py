"""Collectors, and the rollouts that they give."""
