"""A quick share of the random cases. `python tests/fuzz.py START STOP` runs more."""

import pytest
from fuzz_cases import draw


@pytest.mark.parametrize("seed", range(200), ids=lambda seed: str(draw(seed)))
def test_random_call(device, seed):
    case = draw(seed)
    if case.is_long and device.type == "cpu":
        pytest.skip("takes seconds without a GPU")
    case.check(device)
