"""The same estimators, losses and buffers in each library."""
