"""The sizes of an eager module's results, from a few of their values."""

from hypothesis import given, settings
from hypothesis import strategies as st

from dsx.capture.breaks.survey import evaluate, fit
from dsx.capture.sizes import Dimension, Sizes

FORMS = [
    lambda rows, length, c: c,
    lambda rows, length, c: c * length,
    lambda rows, length, c: length + c,
    lambda rows, length, c: c * rows * length,
    lambda rows, length, c: rows * length * length,
    lambda rows, length, c: rows + length,
]


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.sampled_from(FORMS), st.lists(st.integers(2, 50), min_size=5, max_size=5))
def test_a_fit_holds_at_sizes_that_were_not_probed(form, numbers):
    rows, length, constant, *others = numbers
    sizes = Sizes()
    bases = [
        sizes.dimension(Dimension(*each, False)) for each in enumerate(numbers[:2])
    ]

    def observe(*point):
        return dict(zip(sizes.variables, point, strict=True)), form(*point, constant)

    probed = [(rows, length), (2 * rows, length), (rows, 2 * length)]
    found = fit(bases, [observe(*point) for point in probed])
    values, expected = observe(*others)
    assert evaluate(found, values) == expected


def test_a_size_that_follows_no_form_has_no_fit():
    sizes = Sizes()
    length = sizes.dimension(Dimension(0, 8, False))
    (symbol,) = sizes.variables
    assert fit([length], [({symbol: 8}, 7), ({symbol: 16}, 3)]) is None
