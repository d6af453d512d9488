"""The base of `Tensor` on which `declare` installs methods. The stub beside it lists them."""


class TensorMethods:
    __slots__ = ()
