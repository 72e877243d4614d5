"""One definition for each op: its checks, its result's shape and dtype, and its gradient."""
