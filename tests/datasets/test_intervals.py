from itertools import accumulate

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from ringfeed_shared.datasets.intervals import interval_of

SIZES = st.integers(0, 5)


@given(st.lists(SIZES) | st.builds(lambda size, count, last: [size] * count + [last], SIZES, SIZES, SIZES))
def test_each_value_is_found_in_its_interval(sizes):
    starts = [0, *accumulate(sizes)]
    expected = [number for number, size in enumerate(sizes) for _ in range(size)]
    assert interval_of(starts, np.arange(starts[-1])).tolist() == expected
