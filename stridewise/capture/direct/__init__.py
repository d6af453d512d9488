"""The direct tier: when it is proved what a call would record, skip the function's body.

One call is watched to find the code that runs (`watch`). That code can reach only so much
(`bytecode`, `world`), and generated guards check all of it. If a recorded call leaves that world
as it found it, then every call that passes the guards would record the same graph, so it can
run the graph at once and rebuild the results (`entry`, `results`, `tape`).
"""
