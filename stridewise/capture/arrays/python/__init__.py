"""Python's bytecode as a few instructions that are the same in every version, and their machine."""
