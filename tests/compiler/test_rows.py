"""Which functions treat the rows of a batch separately. Every tensor is square, so that no shape gives it away."""

import random

import pytest
import torch
from compiler.comparing import draw
from compiler.operator_cases import CASES
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from briskrl.compiler.recording import Log, tensors_in
from briskrl.compiler.rows import are_separate

WEIGHTS = torch.randn(4, 4, generator=torch.Generator().manual_seed(0))
ORDER = torch.tensor([2, 0, 3, 1])


def partly_written(x, rows):
    y = x.clone()
    y[rows] = x[:2]
    return y


SEPARATE = {
    "linear": lambda x: functional.linear(x, WEIGHTS, WEIGHTS[0]),
    "transposed product": lambda x: (WEIGHTS @ x.T).T,
    "a constant for each row": lambda x: x * torch.arange(1, 5)[:, None],
    "activations": lambda x: functional.elu(x) + functional.gelu(x) + functional.softplus(x.double()).float(),
    "where": lambda x: torch.where(x > 0, x, WEIGHTS).masked_fill(x < -1, 2),
    "softmax": lambda x: x.softmax(1),
    "layer norm": lambda x: functional.layer_norm(x, (4,), WEIGHTS[0], WEIGHTS[1]),
    "mean of a row": lambda x: x - x.mean(1)[:, None],
    "gather": lambda x: x + x.gather(1, x.max(1, True).indices),
    "scatter": lambda x: x.new_zeros(4, 4).scatter(1, x.argmax(1, True), 1.0),
    "columns": lambda x: x[:, ORDER].index_select(1, ORDER),
    "embedding": lambda x: functional.embedding(x.argmax(1), WEIGHTS) + WEIGHTS[x.argmin(1)],
    "cat": lambda x: torch.cat([x[:, 1:], x[:, :1]], 1).roll(1, 1),
    "attention within a row": lambda x: (x.reshape(4, 2, 2) @ x.reshape(4, 2, 2)).reshape(4, 4),
    "rows onto themselves": lambda x: partly_written(x, slice(2)),
}
MIXING = {
    "transpose": lambda x: x.T,
    "product with itself": lambda x: x @ x.T,
    "product from the left": lambda x: WEIGHTS @ x,
    "mean of the batch": lambda x: x - x.mean(0),
    "largest of all": lambda x: x - x.max(),
    "mean of each row, added to a column": lambda x: x - x.mean(1),
    "softmax over rows": lambda x: x.softmax(0),
    "layer norm of all": lambda x: functional.layer_norm(x, (4, 4)),
    "the first row": lambda x: x + x[0],
    "the last row": lambda x: x + x[-1],
    "roll": lambda x: x.roll(1, 0),
    "rows": lambda x: x[ORDER],
    "gather over rows": lambda x: x.gather(0, x.argsort(1)),
    "scatter over rows": lambda x: WEIGHTS.scatter(0, x.argmax(1, True), 1.0),
    "gather by one row": lambda x: x + x.gather(1, ORDER[None]),
    "indices of all rows": lambda x: WEIGHTS[:, x.argmax(1)],
    "an unknown operator": lambda x: x.cumsum(0),
    "rows onto others": lambda x: partly_written(x, slice(2, 4)),
}


def is_proved(function):
    x = WEIGHTS.clone()
    with Log() as log:
        y = function(x)
    return are_separate(log.operations, [x], [y])


@pytest.mark.parametrize("name", [*SEPARATE, *MIXING])
def test_functions_that_mix_rows_are_told_from_those_that_do_not(name):
    assert is_proved((SEPARATE | MIXING)[name]) == (name in SEPARATE)


def test_memory_that_is_seen_as_two_dtypes_proves_nothing():
    assert not is_proved(lambda x: x.roll(1, 0).view(torch.int16).clone().view(torch.float32))


@settings(max_examples=150)
@given(st.lists(st.sampled_from([*SEPARATE, *MIXING, *["transpose"] * 30]), max_size=4), st.integers(0, 3))
def test_where_rows_are_proved_separate_the_others_change_nothing(names, row):
    def function(x):
        for name in names:
            x = (SEPARATE | MIXING)[name](x)
        return x

    if is_proved(function):
        x, other = torch.randn(2, 4, 4, generator=torch.Generator().manual_seed(row))
        other[row] = x[row]
        assert torch.equal(function(x)[row], function(other)[row])


@pytest.mark.parametrize("shape", [(4, 4), (3, 3, 3)])
def test_no_operator_with_a_lowering_is_wrongly_proved_to_keep_rows_separate(shape):
    proved = 0
    for case in (case for case in CASES if "empty" not in case.name):
        specs = [
            x._replace(layout="dense")
            for x in case.specs(shape, case.dtypes[0], random.Random(0), "positive")
        ]
        inputs, others = draw(specs, 0), draw(specs, 1)
        for x, other in zip(inputs, others, strict=True):
            other[1] = x[1]
        with Log() as log:
            outputs = tensors_in(case.call(case.operator, *inputs))
        if are_separate(log.operations, inputs, outputs):
            proved += 1
            for x, y in zip(outputs, tensors_in(case.call(case.operator, *others)), strict=True):
                torch.testing.assert_close(x[1], y[1], equal_nan=True, msg=case.name)
    assert proved > len(CASES) / 2
