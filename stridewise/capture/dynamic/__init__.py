"""Dynamic shapes for the direct tier: one entry for all the sizes that take the same branches.

Sizes and numbers that have changed between calls (`history`, `numbers`) become symbols, thus:

1. While the call is watched, each such number is followed through the user's Python by its
   identity (`variables`), and the operators and arithmetic that it meets are written down
   (`program`). The call itself runs on plain numbers, as ever.
2. That program is run again on stand-ins (`shadow`), whose sizes note every assumption that is made
   of them (`symints`). It records the same graphs, now with symbols.

The assumptions become guards, and whatever holds a size is made anew for each (`resizing`).
"""
