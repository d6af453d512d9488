"""The replay tier, which is lazy tracing: the user's Python runs, and its operations wait."""
