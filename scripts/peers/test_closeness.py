import unittest

import numpy as np

from closeness import Bytes, compare


def raw(values: list[int] | list[float], dtype: str = "<u2") -> Bytes:
    """One rank's tensor."""
    return np.array([values], dtype).view(np.uint8)


def agrees(name: str, ours: Bytes, theirs: Bytes, tokens: int = 1) -> bool:
    (tally,) = compare({name: ours}, {name: theirs}, tokens, None)
    return tally.agrees


class ClosenessTest(unittest.TestCase):
    def test_sums_are_equal_bar_the_sign_of_zero(self) -> None:
        self.assertTrue(agrees("residual_out", raw([0x8000, 0x3F80]), raw([0, 0x3F80])))
        self.assertFalse(agrees("residual_out", raw([0x3F81]), raw([0x3F80])))
        self.assertFalse(agrees("output", raw([0xBF80]), raw([0x3F80])))

    def test_the_norm_may_be_one_step_off(self) -> None:
        self.assertTrue(agrees("norm_out", raw([0x3F7F, 0x8001]), raw([0x3F80, 0])))
        self.assertFalse(agrees("norm_out", raw([0x3F82]), raw([0x3F80])))
        self.assertFalse(agrees("norm_out", raw([0x8001]), raw([0x0001])))

    def test_unwritten_outputs_never_agree(self) -> None:
        self.assertFalse(agrees("norm_out", raw([0xFFFF]), raw([0xFFFF])))
        self.assertFalse(agrees("quant_out", raw([0xFE], "u1"), raw([0xFF], "u1")))

    def test_only_a_few_codes_may_be_one_step_off(self) -> None:
        theirs = raw([0x38] * 200, "u1")
        self.assertTrue(agrees("quant_out", raw([0x39] * 2 + [0x38] * 198, "u1"), theirs))
        self.assertFalse(agrees("quant_out", raw([0x39] * 3 + [0x38] * 197, "u1"), theirs))
        self.assertFalse(agrees("quant_out", raw([0x3A] + [0x38] * 199, "u1"), theirs))

    def test_one_token_scale_may_follow_another_maximum(self) -> None:
        theirs, step = raw([1.0, 1.0, 0.0], "<f4"), 1 + 2**-7
        self.assertTrue(agrees("scale_out", raw([1 + 2**-23, step], "<f4"), theirs, 2))
        self.assertFalse(agrees("scale_out", raw([step, step], "<f4"), theirs, 2))
        self.assertFalse(agrees("scale_out", raw([1.0, 1.02], "<f4"), theirs, 2))
        self.assertFalse(agrees("scale_out", raw([1.0, float("nan")], "<f4"), theirs, 2))

    def test_a_group_scale_excuses_only_its_own_codes(self) -> None:
        # Two tokens of five groups of two. Token 1's last group has its scale at byte 20.
        theirs = {"quant_out": raw([0x38] * 20, "u1"), "scale_out": raw([120] * 24, "u1")}
        ours = {name: tensor.copy() for name, tensor in theirs.items()}
        ours["scale_out"][0, 20] = 121
        ours["quant_out"][0, 18:] = 0x30
        self.assertEqual([(t.near, t.far) for t in compare(ours, theirs, 2, 2)], [(0, 0), (1, 0)])
        ours["quant_out"][0, 17] = 0x30
        self.assertFalse(compare(ours, theirs, 2, 2)[0].agrees)
