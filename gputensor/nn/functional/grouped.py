"""Matrix products over groups of unequal sizes."""

from gputensor.core.dtypes import DTypeLike, Kind
from gputensor.core.errors import ArgumentError, DTypeError, ShapeError
from gputensor.ops.checks import check_same_device, check_same_dtype, check_tensor, dtype_of_kind
from gputensor.ops.nn.ragged_matmul import ragged_inner_product, ragged_product
from gputensor.ops.precision import lowered
from gputensor.tensors import FloatTensor, IntTensor

_OP = "grouped_mm"


def grouped_mm(
    mat_a: FloatTensor,
    mat_b: FloatTensor,
    *,
    offs: IntTensor | None = None,
    bias: FloatTensor | None = None,
    out_dtype: DTypeLike | None = None,
) -> FloatTensor:
    """A matrix product for each group, where group g ends at `offs[g]`. The host never reads those.

    For (m, k) and (groups, k, n), `offs` cuts m, and for (groups, m, k) and (k, n) it cuts n. Both
    give (m, n), with zeros past the last group. For (m, k) and (k, n) it cuts k, which gives
    (groups, m, n). Two stacks take no `offs`. A `bias` or another `out_dtype` raises.
    """
    check_tensor(_OP, mat_a, Kind.FLOAT, "mat_a")
    mat_a, mat_b = lowered(mat_a), lowered(mat_b)
    check_same_dtype(_OP, mat_a, mat_b)
    check_same_device(_OP, mat_a, mat_b)
    if bias is not None:
        raise ArgumentError(f"{_OP}: a bias is not supported; add it to the result")
    if out_dtype is not None and dtype_of_kind(_OP, out_dtype, Kind.FLOAT) is not mat_a.dtype:
        raise DTypeError(f"{_OP}: out_dtype must be the inputs' {mat_a.dtype}, not {out_dtype}")
    left, right = mat_a.shape, mat_b.shape
    if not {len(left), len(right)} <= {2, 3} or left[-1] != right[-2]:
        raise ShapeError(
            f"{_OP}: needs shapes ([groups,] m, k) and ([groups,] k, n), not {left} and {right}"
        )
    if len(left) == len(right) == 3:
        if offs is not None:
            raise ArgumentError(f"{_OP}: two stacks of matrices, {left} and {right}, take no offs")
        if left[0] != right[0]:
            raise ShapeError(f"{_OP}: shapes {left} and {right} differ in their number of groups")
        return mat_a @ mat_b
    if offs is None:
        raise ArgumentError(f"{_OP}: shapes {left} and {right} need offs, the end of each group")
    check_tensor(_OP, offs, Kind.INT, "offs")
    check_same_device(_OP, mat_a, offs)
    if len(offs.shape) != 1 or left[:-2] + right[:-2] not in ((), offs.shape):
        raise ShapeError(
            f"{_OP}: offs must list one end for each group of {left} and {right}, "
            f"not have shape {offs.shape}"
        )
    if len(right) == 3:
        return ragged_product(_OP, mat_a, mat_b, offs)
    if len(left) == 3:
        return ragged_product(_OP, mat_b.T, mat_a.transpose(1, 2), offs).T
    return ragged_inner_product(_OP, mat_a, mat_b, offs)
