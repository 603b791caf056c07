"""A run on the disk: its folder, record, checkpoints and metrics, and the pictures made from it."""
