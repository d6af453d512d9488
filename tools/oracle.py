"""Preparing a process in which PyTorch's libraries run on PyTorch itself."""

import importlib.util
from unittest import mock


def import_torchvision():
    """Its C++ operators load only beside the build of PyTorch that they were made for.

    With another, such as the one for CPUs, describing them fails, and so does the import.
    """
    if importlib.util.find_spec("torchvision") is not None:
        with mock.patch("torch.library.register_fake", lambda name: lambda function: function):
            importlib.import_module("torchvision")
