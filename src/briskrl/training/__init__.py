"""Training, and what it gives: agents and their evaluation."""
