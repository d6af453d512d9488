"""What `explain` and `stats` tell of a compiled function."""
