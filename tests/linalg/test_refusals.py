import pumice as pu
import pytest
from pumice.apps.linalg import Attention, Convolution, LayerNorm, Matmul, RmsNorm, RunningSum, Softmax, Total


@pytest.mark.parametrize(
    ("kernel", "shapes", "options", "message"),
    [
        (Matmul, [(3, 4), (4,)], {}, "in1 has rank 1, but at least 2 is needed"),
        (Convolution, [(5, 5, 3), (2, 3, 3, 3)], {}, "in0 has rank 3, but 4 is needed"),
        (Convolution, [(1, 5, 5, 3), (2, 3, 3, 3)], {"stride": 0}, "must be at least 1"),
        (Attention, [(8,), (8, 8), (8, 8)], {}, "in0 has rank 1"),
        (Attention, [(8, 8), (2, 8, 8), (2, 8, 8)], {}, "in1 has rank 3, but 2 is needed"),
        (Attention, [(2, 1, 8, 8), (3, 1, 8, 8), (2, 1, 8, 8)], {}, "leading axes of in1 and in0 are 3 and 2"),
        (Attention, [(2, 8, 8), (2, 8, 8), (2, 8, 8), (4, 8, 8)], {}, "leading axes of in3 and in0 are 4 and 2"),
        (Attention, [(8, 8), (8, 8), (8, 8), (8,)], {}, "in3 has rank 1"),
        (Attention, [(8, 8), (8, 8), (8, 8)], {"block": (8, 0)}, "must be at least 1"),
        (Softmax, [()], {}, "in0 has rank 0"),
        (LayerNorm, [(3, 4), (4,), (5,)], {}, "lengths of in2 and of a row are 5 and 4"),
        (RmsNorm, [(3, 4), (5,)], {}, "lengths of in1 and of a row are 5 and 4"),
        (Total, [()], {}, "in0 has rank 0, but 1 is needed"),
        (RunningSum, [(3, 4)], {}, "in0 has rank 2, but 1 is needed"),
    ],
)
def test_operands_that_dont_fit_are_named(kernel, shapes, options, message):
    with pytest.raises(pu.DefinitionError, match=message):
        kernel(*[pu.Input(f"in{n}", pu.f32, shape) for n, shape in enumerate(shapes)], **options)
