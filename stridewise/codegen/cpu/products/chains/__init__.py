"""A product, a depthwise filter and perhaps another product, fused a row of the image at a time.

The wide images between them, which are most of what a MobileNet moves, then never exist. Each
kernel is compiled for a single row. A task walks down a band of the image, and keeps a window of
the first one's rows on its stack.
"""
