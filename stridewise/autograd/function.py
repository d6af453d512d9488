"""Operations with a backward pass of the user's own."""

from stridewise.eager.autograd.function import Function, FunctionCtx, once_differentiable

__all__ = ["Function", "FunctionCtx", "once_differentiable"]
