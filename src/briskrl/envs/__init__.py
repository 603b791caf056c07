"""Vector environments: the pool, its workers, and the environments of other libraries."""
