"""From a rolled loop to a routine, and from a routine's graphs to loops."""
