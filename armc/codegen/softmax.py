"""Softmax. A code has only 256 differences from the largest, so their exponentials are a table."""

import numpy as np

from armc.codegen import rescaling
from armc.codegen.assembly import Family
from armc.codegen.families import Thumb
from armc.codegen.layers import Softmax
from armc.codegen.reference import NEWTON_SLOPE, NEWTON_START, SOFTMAX_SUM_BITS, exponentials
from armc.codegen.routines import CODES_IN, CODES_OUT, Constant, Kernel, c_routine


def softmax(layer: Softmax, family: Family) -> Kernel:
    table = exponentials(layer)
    table = table[: np.flatnonzero(table)[-1] + 2]  # one zero stands for all that follow
    body = f"""
        for (int32_t row = 0; row < {layer.rows}; row++, x += {layer.length}, out += {layer.length}) {{
            int32_t largest = -128, bits = 32;
            uint32_t sum = 0;
            for (int32_t i = 0; i < {layer.length}; i++)
                largest = x[i] > largest ? x[i] : largest;
            for (int32_t i = 0; i < {layer.length}; i++) {{
                uint32_t exponential = (uint32_t)table[largest - x[i] < last ? largest - x[i] : last];
                sum += (exponential + {2 ** (SOFTMAX_SUM_BITS - 1)}) >> {SOFTMAX_SUM_BITS};
            }}
            for (; sum < 0x80000000u && bits > 0; sum <<= 1)
                bits--;

            /* The reciprocal, by three of Newton's steps in Q2.29. */
            int32_t half = (int32_t)(sum >> 1), guess = {NEWTON_START} + fixed_product(half, {NEWTON_SLOPE});
            for (int32_t step = 0; step < 3; step++)
                guess += 4 * fixed_product(guess, (1 << 29) - fixed_product(half, guess));
            guess = guess < 1 << 30 ? 2 * guess : INT32_MAX;

            for (int32_t i = 0; i < {layer.length}; i++) {{
                int32_t share = fixed_product(guess, table[largest - x[i] < last ? largest - x[i] : last]);
                share = fixed_halved(share, bits + {SOFTMAX_SUM_BITS - 9});
                out[i] = (int8_t)((share < 255 ? share : 255) - 128);
            }}
        }}"""
    for_row, for_code = (270, 75) if family is Thumb else (120, 47)
    parameters = [CODES_IN, CODES_OUT, "const int32_t *table", "int32_t last"]
    instructions = layer.rows * (for_row + for_code * layer.length)
    comment = f"The softmax of {layer.rows} x {layer.length} codes."
    routine = c_routine("softmax", comment, parameters, body, instructions, rescaling.fixed_point(family))
    return Kernel(routine, (Constant.of_words("exponentials", table), len(table) - 1), lead=0)
