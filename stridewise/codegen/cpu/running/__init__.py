"""Running machine code: launches, their memory, the native driver and its threads."""
