"""Random Python around tensor code, compiled against eager: objects, optimizers and settings.

    python -m tools.fuzz_state --count 20000 [--seed SEED] [--jobs N]

A program keeps a few `subjects` (a number, a list, an optimizer) in random `places`, and has a
function that uses them. It calls the function until it may run directly, changes something, and
calls it again, perhaps with another size each time.

The `writer` makes its source, and `comparison` runs that twice, to see whether an
`observer` can tell compiled from eager. A failure is cut down by `shrinking`, and printed as a
script. To try something new, add a line to a table in `subjects` or `places`.
"""
