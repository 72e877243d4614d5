"""The matrix routines of the `Lapack` primitive, written once for NumPy and for CuPy."""

from typing import Any

import numpy as np

from gputensor.core.errors import LinAlgError
from gputensor.core.primitives import MatrixRoutine

_SINGULAR = "a matrix is singular; gt.linalg.pinv works for any matrix"
_CAUSES = {"solve": _SINGULAR, "cholesky": "a matrix is not positive definite"}


def run(xp: Any, op: str, routine: MatrixRoutine, a: Any, *others: Any) -> Any:
    """`xp` is the library whose arrays these are."""
    try:
        return _packed(xp, routine, a, *others)
    except np.linalg.LinAlgError:
        cause = _CAUSES.get(routine, "it did not converge; look for NaN or inf in the input")
        raise LinAlgError(f"{op}: {cause}") from None


def _packed(xp: Any, routine: MatrixRoutine, a: Any, *others: Any) -> Any:
    linalg = xp.linalg
    match routine:
        case "solve" | "cholesky":
            return getattr(linalg, routine)(a, *others)
        case "det":
            return linalg.det(a)[..., None, None]
        case "slogdet":
            return xp.stack(tuple(linalg.slogdet(a)), -1)[..., None]
        case "qr":
            return xp.concatenate(tuple(linalg.qr(a)), -2)
        case "complement":
            return linalg.qr(a, "complete")[0][..., a.shape[-1] :]
        case "eigh":
            values, vectors = linalg.eigh(a)
            return xp.concatenate((values[..., None, :], vectors), -2)
        case "pinvh":
            a = xp.tril(a) + xp.tril(a, -1).swapaxes(-1, -2)
    u, s, vh = linalg.svd(a, full_matrices=False)
    s = s[..., None, :]
    if routine == "svd":
        return xp.concatenate((u, s, vh), -2)
    atol, rtol = others
    dropped = s <= xp.maximum(atol, rtol * s[..., :1])
    return (vh.swapaxes(-1, -2) / xp.where(dropped, xp.inf, s)) @ u.swapaxes(-1, -2)
