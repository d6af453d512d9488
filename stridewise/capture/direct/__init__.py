"""The direct tier: when it is known what a call would record, skip the function's body.

A replayed call is watched as CPython runs it (`watch`, `bytecode`, `cpython`). Each instruction
says what it reads and writes (`instructions`, `attributes`, `calls`, `exposure`, `natives`,
`outside`). Each read of something older than the call becomes a guard (`guards`, `places`,
`classes`, `tensors`), and each write a store (`stores`). Whatever is not understood ends the
attempt. The guards, the launches and an epilogue make an entry (`writing`), which is used once a
second replayed call has led to the very same one (`script`, `tier`). With `../dynamic`, one entry
serves many sizes.
"""
