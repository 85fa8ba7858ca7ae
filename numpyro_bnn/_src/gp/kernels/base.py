"""`Kernel`, and the ways to build one kernel from others."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from numpyro_bnn._src.gp.kernels.hyperparameters import hyperparameter
from numpyro_bnn._src.gp.kernels.points import Points, read


class Kernel:
    """The base class of covariance functions. A kernel is a pytree of its hyperparameters.

    Call a kernel on inputs to get their covariance matrix. You can add and multiply kernels with
    one another, with non-negative numbers and with tinygp's kernels.

    To write your own, define ``_matrix(x1, x2)`` for float arrays of shapes (n, d) and (m, d). You
    may also define a faster ``_diag(x)``. Every attribute is a leaf of the pytree, except those
    named in ``static``.

    Examples:
        >>> import numpy as np
        >>> import numpyro_bnn as bnn
        >>> class Polynomial(bnn.gp.kernels.Kernel):
        ...     static = ("degree",)
        ...
        ...     def __init__(self, offset, degree):
        ...         self.offset, self.degree = offset, degree
        ...
        ...     def _matrix(self, x1, x2):
        ...         return (x1 @ x2.T + self.offset) ** self.degree
        >>> kernel = 2.0 * Polynomial(offset=1.0, degree=2)
        >>> kernel(np.array([0.0, 1.0])).tolist()
        [[2.0, 2.0], [2.0, 8.0]]
    """

    static: ClassVar[tuple[str, ...]] = ()
    __array_ufunc__ = None  # So that a NumPy number leaves its arithmetic to the kernel.

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "_matrix" in vars(cls):  # What it inherits would pass over the new formula.
            for name in {"_between", "_within", "_diag"} - set(vars(cls)):
                setattr(cls, name, getattr(Kernel, name))

        def flatten(kernel: Kernel) -> tuple[Any, Any]:
            attributes = vars(kernel)
            names = tuple(name for name in attributes if name not in cls.static)
            options = tuple((name, x) for name, x in attributes.items() if name in cls.static)
            return [(jax.tree_util.GetAttrKey(n), attributes[n]) for n in names], (names, options)

        def unflatten(structure: Any, leaves: Any) -> Kernel:
            kernel = object.__new__(cls)  # With no checks: JAX puts any object in a leaf's place.
            vars(kernel).update(zip(structure[0], leaves, strict=True), **dict(structure[1]))
            return kernel

        jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)

    def __call__(self, x1: ArrayLike, x2: ArrayLike | None = None) -> jax.Array:
        """Computes the covariance between each row of ``x1`` and each row of ``x2``.

        Args:
            x1: Inputs with n rows. Shape (n,) is one column, and axes after the first are
                flattened.
            x2: Inputs with m rows and the same columns. By default they are ``x1``.

        Returns:
            A matrix of shape (n, m).
        """
        first = read("x1", x1)
        second = first if x2 is None else read("x2", x2)
        shapes = first.high.shape, second.high.shape
        if np.prod(shapes[0][1:]) != np.prod(shapes[1][1:]):
            raise ValueError(
                f"`x1` has shape {shapes[0]} and `x2` has shape {shapes[1]}. They must have the "
                "same number of columns."
            )
        return self._between(first, second)

    def diag(self, x: ArrayLike) -> jax.Array:
        """Computes the variance at each row, in time that is linear in the rows.

        Args:
            x: Inputs with n rows.

        Returns:
            The diagonal of ``kernel(x)``, of shape (n,).
        """
        return self._within(read("x", x))

    def on_columns(self, columns: int | slice | Sequence[int]) -> Kernel:
        """Restricts this kernel to some columns of the inputs.

        Args:
            columns: One index, a slice or a list of indices.

        Returns:
            A kernel that takes all the columns, and ignores the others.
        """
        return Columns(self, columns)

    def _matrix(self, x1: jax.Array, x2: jax.Array) -> jax.Array:
        raise NotImplementedError(f"{type(self).__name__} must define `_matrix(self, x1, x2)`.")

    def _diag(self, x: jax.Array) -> jax.Array:
        return jax.vmap(lambda row: self._matrix(row[None], row[None])[0, 0])(x)

    # A kernel that needs its inputs' shape, or all their digits, overrides these two instead.

    def _between(self, x1: Points, x2: Points) -> jax.Array:
        matrix, shape = self._matrix(x1.flat().value, x2.flat().value), (len(x1.high), len(x2.high))
        if jnp.shape(matrix) != shape:
            raise ValueError(
                f"`{type(self).__name__}._matrix` must return shape {shape} for these inputs, but "
                f"returned {jnp.shape(matrix)}."
            )
        return matrix

    def _within(self, x: Points) -> jax.Array:
        return self._diag(x.flat().value)

    def __add__(self, other: KernelLike | ArrayLike) -> Kernel:
        return Sum(self, _operand(other))

    def __radd__(self, other: KernelLike | ArrayLike) -> Kernel:
        is_start_of_sum = isinstance(other, int) and other == 0
        return self if is_start_of_sum else Sum(_operand(other), self)

    def __mul__(self, other: KernelLike | ArrayLike) -> Kernel:
        return Product(self, _operand(other))

    def __rmul__(self, other: KernelLike | ArrayLike) -> Kernel:
        return Product(_operand(other), self)

    def __repr__(self) -> str:
        def show(value: object) -> str:
            if isinstance(value, jax.core.Tracer):
                return f"<traced {value.shape}>"
            if isinstance(value, float | np.ndarray | jax.Array):
                style: Any = {"float_kind": "{:.4g}".format}
                text = np.array2string(np.asarray(value), separator=", ", formatter=style)
                return " ".join(text.split())
            return repr(value)

        listed = ", ".join(f"{name}={show(value)}" for name, value in vars(self).items())
        return f"{type(self).__name__}({listed})"


#: A `Kernel`, or one of tinygp's, which is a callable.
KernelLike = Kernel | Callable[..., jax.Array]


class Constant(Kernel):
    """The constant kernel, ``k(x, y) = variance``, for an offset that all rows share.

    Args:
        variance: The prior variance of the offset. The default is 1.
    """

    def __init__(self, variance: ArrayLike = 1.0) -> None:
        self.variance = hyperparameter("variance", variance, "non-negative")

    def _matrix(self, x1: jax.Array, x2: jax.Array) -> jax.Array:
        return jnp.full((len(x1), len(x2)), self.variance, x1.dtype)

    def _diag(self, x: jax.Array) -> jax.Array:
        return jnp.full(len(x), self.variance, x.dtype)


class Sum(Kernel):
    """``left + right``."""

    def __init__(self, left: Kernel, right: Kernel) -> None:
        self.left, self.right = left, right

    def _between(self, x1: Points, x2: Points) -> jax.Array:
        return self.left._between(x1, x2) + self.right._between(x1, x2)

    def _within(self, x: Points) -> jax.Array:
        return self.left._within(x) + self.right._within(x)

    def __repr__(self) -> str:
        return f"{self.left!r} + {self.right!r}"


class Product(Kernel):
    """``left * right``."""

    def __init__(self, left: Kernel, right: Kernel) -> None:
        self.left, self.right = left, right

    def _between(self, x1: Points, x2: Points) -> jax.Array:
        return self.left._between(x1, x2) * self.right._between(x1, x2)

    def _within(self, x: Points) -> jax.Array:
        return self.left._within(x) * self.right._within(x)

    def __repr__(self) -> str:
        parts = (self.left, self.right)
        return " * ".join(f"({part!r})" if isinstance(part, Sum) else repr(part) for part in parts)


class Columns(Kernel):
    """A kernel that sees some of the inputs' columns."""

    static = ("columns",)

    def __init__(self, kernel: Kernel, columns: int | slice | Sequence[int]) -> None:
        self.kernel = kernel
        if isinstance(columns, slice):  # Before Python 3.12 a slice is not hashable.
            self.columns: Any = ("slice", columns.start, columns.stop, columns.step)
            return
        indices = np.atleast_1d(columns)
        if indices.ndim > 1 or indices.dtype.kind not in "iu" or not indices.size:
            raise ValueError(
                f"`columns` must be an index, a slice or a list of indices, got {columns!r}."
            )
        self.columns = tuple(indices.tolist())

    def _given(self) -> slice | list[int]:
        return slice(*self.columns[1:]) if self.columns[0] == "slice" else list(self.columns)

    def select(self, x: Points) -> Points:
        """The columns that the kernel sees."""
        x, given = x.flat(), self._given()
        width = x.high.shape[1]
        indices = range(width)[given] if isinstance(given, slice) else given
        if not indices or not all(-width <= index < width for index in indices):
            raise ValueError(f"`columns` is {given}, but the inputs have {width} column(s).")
        return x.at((slice(None), np.asarray(indices)))

    def _between(self, x1: Points, x2: Points) -> jax.Array:
        return self.kernel._between(self.select(x1), self.select(x2))

    def _within(self, x: Points) -> jax.Array:
        return self.kernel._within(self.select(x))

    def __repr__(self) -> str:
        return f"({self.kernel!r}).on_columns({self._given()})"


class FromTinygp(Kernel):
    """One of tinygp's kernels, which gets the inputs in the shape that they were given."""

    def __init__(self, kernel: Callable[..., jax.Array]) -> None:
        self.kernel = kernel

    def _between(self, x1: Points, x2: Points) -> jax.Array:
        return self.kernel(x1.value, x2.value.reshape(len(x2.high), *x1.high.shape[1:]))

    def _within(self, x: Points) -> jax.Array:
        return self.kernel(x.value)

    def __repr__(self) -> str:
        return repr(self.kernel)


def as_kernel(kernel: Any) -> Kernel:
    """Returns a `Kernel` for one of these or for one of tinygp's."""
    if isinstance(kernel, Kernel):
        return kernel
    if isinstance(kernel, type) and issubclass(kernel, Kernel):
        raise ValueError(f"`kernel` is a class. Call it, as in `{kernel.__name__}(...)`.")
    kinds = _tinygp_classes(kernel)
    if "Kernel" not in kinds:
        raise ValueError(
            "`kernel` must be one of `gp.kernels`, a subclass of `gp.kernels.Kernel` or a tinygp "
            f"kernel, got {type(kernel).__name__}."
        )
    # tinygp's own `+` and `*` take one of these kernels for the value of a constant.
    parts = jax.tree.leaves(kernel, is_leaf=lambda node: isinstance(node, Kernel))
    if not any(isinstance(part, Kernel) for part in parts):
        return FromTinygp(kernel)
    if "Constant" in kinds:
        return as_kernel(kernel.value)
    if kinds & {"Sum", "Product"}:
        combine = Sum if "Sum" in kinds else Product
        return combine(as_kernel(kernel.kernel1), as_kernel(kernel.kernel2))
    raise ValueError(
        f"`kernel` is tinygp's {type(kernel).__name__}, which cannot hold one of `gp.kernels`. "
        "Combine the two kinds only by `+` and `*`, with that of `gp.kernels` first."
    )


def _tinygp_classes(value: object) -> set[str]:
    bases = type(value).__mro__
    return {base.__name__ for base in bases if base.__module__.partition(".")[0] == "tinygp"}


def _operand(value: Any) -> Kernel:
    is_number = isinstance(value, numbers.Number | np.ndarray | jax.Array)
    return Constant(value) if is_number else as_kernel(value)
