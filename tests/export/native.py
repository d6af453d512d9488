"""Calling a built program through its C interface."""

import ctypes
import subprocess

import stridewise as torch


class Built:
    """Linked with nothing but the C library: any other symbol that it needs is an error."""

    def __init__(self, program, folder, **options):
        torch.export.build(program, folder, **options)
        libraries = ["-nodefaultlibs", "-Wl,--no-undefined", "-lc", "-lm", "-lpthread"]
        link = ["cc", "-shared", "model.o", *libraries, "-o", "model.so"]
        subprocess.run(link, cwd=folder, check=True)
        self.library = ctypes.CDLL(str(folder / "model.so"))
        self.library.model_output_elements.restype = ctypes.c_int64
        self.library.model_message.restype = ctypes.c_char_p
        self.weights = ctypes.c_void_p()
        assert self.load(folder / "model.weights") == 0

    def load(self, path):
        self.library.model_free(self.weights)
        return self.library.model_load(bytes(path), ctypes.byref(self.weights))

    def run(self, sizes, *tensors):
        pointers = [ctypes.c_void_p(None if x is None else x.data_ptr()) for x in tensors]
        return self.library.model_run(self.weights, *map(ctypes.c_int64, sizes), *pointers)

    def elements(self, output, sizes):
        return self.library.model_output_elements(output, *map(ctypes.c_int64, sizes))

    def check(self, sizes, inputs, expected, **tolerances):
        """The outputs are not aligned, and have guards on both sides."""
        expected = expected if isinstance(expected, tuple) else (expected,)
        rooms = [torch.ones(x.numel() + 34, dtype=x.dtype) for x in expected]
        assert self.run(sizes, *inputs, *[room[17:] for room in rooms]) == 0
        for number, (room, x) in enumerate(zip(rooms, expected)):
            assert self.elements(number, sizes) == x.numel()
            torch.testing.assert_close(room[17:-17].view(x.shape), x, **tolerances)
            assert (room[:17] == 1).all() and (room[-17:] == 1).all()
