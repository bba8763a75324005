"""Index arithmetic at sizes where a careless rewrite would leave 32 bits."""

import numpy as np
import pumice as pu
import pytest

x = pu.Var("x")


def transposed(source, rows, columns):
    result = pu.Func("transposed", (rows * columns,))
    result[x] = source[x % rows * columns + x // rows]
    return result


@pytest.mark.parametrize("rounds", [2, 3, 5])
@pytest.mark.parametrize("checked", [False, True])
def test_repeated_transposes_of_an_image(each_device, rounds, checked):
    rows, columns = 3, 224 * 224
    result, expected = pu.Input("a", pu.i32, (rows * columns,)), np.arange(rows * columns, dtype=np.int32)
    given = expected
    for _ in range(rounds):
        result, expected = transposed(result, rows, columns), expected.reshape(rows, columns).T.ravel()
    np.testing.assert_array_equal(pu.compile(result, device=each_device, checked=checked)(given), expected)
