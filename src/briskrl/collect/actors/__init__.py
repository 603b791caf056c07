"""Collection by actors: processes or Ray actors that each hold some environments and a copy of the policy."""
