import numpy as np
import pytest
from gymnasium import spaces

from briskrl.spaces import OneHot, is_image


def test_one_hot_holds_exactly_the_unit_vectors():
    space = OneHot(3, seed=0)
    assert {tuple(space.sample()) for _ in range(50)} == {(1, 0, 0), (0, 1, 0), (0, 0, 1)}
    assert [np.array(x) in space for x in ([0, 1, 0], [0, 0, 0], [1, 1, 0])] == [True, False, False]


@pytest.mark.parametrize(
    ("shape", "image"),
    [
        ((210, 160, 3), True),
        ((4, 84, 84), True),
        ((84, 84), True),
        ((4, 96, 96, 3), True),
        ((128,), False),
        ((4, 128), False),
        ((7, 7, 3), False),
    ],
)
def test_images_are_told_from_other_bytes(shape, image):
    assert is_image(spaces.Box(0, 255, shape, np.uint8)) == image
