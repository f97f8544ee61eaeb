"""Picklable method calls whose names, arguments and results mypy checks."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Concatenate


def bind_arguments[Receiver, **Parameters, Result](
    method: Callable[Concatenate[Receiver, Parameters], Result],
    /,
    *args: Parameters.args,
    **kwargs: Parameters.kwargs,
) -> Callable[[Receiver], Result]:
    """Return a picklable equivalent of `lambda receiver: method(receiver, *args, **kwargs)`.

    `method` is called as given, so take it from the receiver's concrete class: `Index.get`.
    """
    return functools.partial(_call_method, method, args, kwargs)


def _call_method[Result](
    method: Callable[..., Result],
    args: Sequence[object],
    kwargs: Mapping[str, object],
    receiver: object,
) -> Result:
    return method(receiver, *args, **kwargs)
