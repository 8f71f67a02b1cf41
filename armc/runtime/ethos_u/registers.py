"""The NPU's commands and registers, as data.

A register's value is its command's 16-bit parameter, with the payload word above that if there is one.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

PAYLOAD = 0x4000  # in a command's code: a 32-bit word follows


@dataclass(frozen=True)
class Field:
    first: int
    bits: int
    names: Mapping[int, str] | None = None  # of the values that the hardware knows


@dataclass(frozen=True)
class Register:
    code: int
    fields: Mapping[str, Field] = field(default_factory=dict)


def _choice(first: int, bits: int, names: str = "", **at: int) -> Field:
    """`names` count from zero."""
    return Field(first, bits, dict(enumerate(names.split())) | {value: name for name, value in at.items()})


def _run(code: int, names: str) -> dict[str, Register]:
    """Plain numbers under consecutive codes."""
    return {name: Register(code + at) for at, name in enumerate(names.split())}


def _feature_map(name: str, zero_point: int, tiles: int, addresses: int) -> dict[str, Register]:
    return {
        f"{name}_ZERO_POINT": Register(zero_point),
        f"{name}_REGION": Register(tiles + 5),
        **_run(tiles, f"{name}_WIDTH0_M1 {name}_HEIGHT0_M1 {name}_HEIGHT1_M1"),
        **_run(PAYLOAD + addresses, " ".join(f"{name}_BASE{tile}" for tile in range(4))),
        **_run(PAYLOAD + addresses + 4, f"{name}_STRIDE_X {name}_STRIDE_Y {name}_STRIDE_C"),
    }


_LAYOUT = {"signed": Field(0, 1), "format": _choice(6, 2, "NHWC NHCWB16")}
_INPUT = _LAYOUT | {"log2_bytes": Field(2, 2)}
_OUTPUT = _LAYOUT | {"log2_bytes": Field(1, 2), "has_global_scale": Field(8, 1)}
_DMA_SIDE = {"region": Field(0, 3), "is_internal": Field(8, 1), "axes": _choice(9, 2, "1D 2D 3D")}
_ELEMENTWISE = "MUL ADD SUB MIN MAX LRELU ABS CLZ SHR SHL"

_EVERY_FAMILY = {
    **_run(0x000, "OP_STOP OP_IRQ"),
    "OP_CONV": Register(0x002, {"has_computed_weights": Field(0, 1)}),
    "OP_DEPTHWISE": Register(0x003),
    **_run(0x010, "OP_DMA_START OP_DMA_WAIT OP_KERNEL_WAIT OP_PMU_MASK"),
    **_feature_map("IFM", 0x109, 0x10A, 0x00),
    **_feature_map("OFM", 0x118, 0x11A, 0x10),
    **_feature_map("IFM2", 0x189, 0x18A, 0x80),
    **_run(0x100, "IFM_PAD_TOP IFM_PAD_LEFT IFM_PAD_RIGHT IFM_PAD_BOTTOM IFM_DEPTH_M1"),
    "IFM_UPSCALE": Register(0x107, {"mode": _choice(0, 2, "NONE NEAREST ZEROS")}),
    **_run(0x111, "OFM_WIDTH_M1 OFM_HEIGHT_M1 OFM_DEPTH_M1"),
    **_run(0x115, "OFM_BLK_WIDTH_M1 OFM_BLK_HEIGHT_M1 OFM_BLK_DEPTH_M1"),
    **_run(0x120, "KERNEL_WIDTH_M1 KERNEL_HEIGHT_M1"),
    "KERNEL_STRIDE": Register(
        0x122,
        {
            "x_low": Field(0, 1),
            "y_low": Field(1, 1),
            "is_part_kernel": Field(2, 1),
            "x_dilated": Field(3, 1),
            "y_dilated": Field(4, 1),
            "sub_kernel": _choice(5, 1, "8x8 4x4"),
            "x_high": Field(6, 1),
            "y_high": Field(9, 1),
        },
    ),
    **_run(0x126, "ACTIVATION_MIN ACTIVATION_MAX WEIGHT_REGION SCALE_REGION"),
    "BLOCKDEP": Register(0x12F),
    **_run(0x132, "DMA0_SIZE0 DMA0_SIZE1"),
    **_run(PAYLOAD + 0x20, "WEIGHT0_BASE WEIGHT0_LENGTH SCALE0_BASE SCALE0_LENGTH"),
    **_run(PAYLOAD + 0x30, "DMA0_SRC DMA0_DST DMA0_LEN"),
    **_run(PAYLOAD + 0x90, "WEIGHT1_BASE WEIGHT1_LENGTH"),
}

_U55_ROUNDING = {"rounding": _choice(14, 2, "DOUBLE TO_ZERO HALF_UP")}
_U55_SCALE = {"shift": Field(0, 6), "multiplier": Field(16, 32)}
_U55_ACTIVATIONS = _choice(0, 5, "NONE", TANH=3, SIGMOID=4, **{f"TABLE_{slot}": 16 + slot for slot in range(8)})

U55 = _EVERY_FAMILY | {
    "OP_POOL": Register(0x005, {"mode": _choice(0, 3, "MAX AVERAGE REDUCE_SUM")}),
    "OP_ELEMENTWISE": Register(0x006, {"mode": _choice(0, 6, _ELEMENTWISE)}),
    "IFM_PRECISION": Register(0x105, _INPUT | _U55_ROUNDING | {"scaled_operand": _choice(8, 2, "BOTH A B")}),
    "IFM2_PRECISION": Register(0x185, _INPUT),
    "OFM_PRECISION": Register(0x114, _OUTPUT | _U55_ROUNDING),
    "IFM_IB_END": Register(0x10D),
    "PARALLEL_MODE": Register(0x123),
    "ACC_FORMAT": Register(0x124, {"is_wide": Field(0, 1)}),
    "ACTIVATION": Register(
        0x125, {"function": _U55_ACTIVATIONS, "range": _choice(12, 3, "OUTPUT", UINT8=2, INT8=3, INT16=5)}
    ),
    "AB_START": Register(0x12D),
    "DMA0_SRC_REGION": Register(0x130, _DMA_SIDE),
    "DMA0_DST_REGION": Register(0x131, _DMA_SIDE),
    "IFM2_BROADCAST": Register(0x180, {"axes": Field(0, 3), "is_swapped": Field(6, 1), "is_scalar": Field(7, 1)}),
    "IFM2_SCALAR": Register(0x181),
    "IFM2_IB_START": Register(0x18D),
    "OFM_SCALE": Register(PAYLOAD + 0x24, _U55_SCALE),
    "OPA_SCALE": Register(PAYLOAD + 0x25, _U55_SCALE),
    "OPB_SCALE": Register(PAYLOAD + 0x26, {"multiplier": Field(16, 16)}),
    **_run(PAYLOAD + 0x33, "DMA0_SKIP0 DMA0_SKIP1"),
    **_run(PAYLOAD + 0x92, "SCALE1_BASE SCALE1_LENGTH"),
}

_STORAGE = {"storage": _choice(14, 2, "TILES TILES_3X1 CHAIN NONE")}
_BROADCAST = {"axes": Field(0, 3), "is_scalar": Field(3, 1)}
_INDEXED_DMA_SIDE = _DMA_SIDE | {"is_indexed": Field(11, 1)}
_U85_SCALE = {"shift": Field(0, 6), "first_rounding": Field(6, 5), "multiplier": Field(16, 31)}
_U85_INPUT_SCALE = _U85_SCALE | {"rounding": _choice(13, 1, "DOUBLE HALF_UP")}
_U85_ROUNDINGS = "DOUBLE HALF_UP DOUBLE_UP HALF_AWAY TO_ZERO FLOOR"
_U85_ELEMENTWISE = _choice(
    0, 6, f"{_ELEMENTWISE} LSR DIV", EQ=16, NE=17, GE=18, GT=19, AND=33, OR=34, XOR=35, NOT=36, AND_NOT=42
)
_U85_ACTIVATIONS = _choice(0, 5, "NONE U8_U8", S8_S8=4, S8_S16=5, S8_S32=7, S16_S16=8, S16_S32=9, TANH=10, SIGMOID=11)
_RESIZE_STEP = {"whole": Field(0, 4), "remainder": Field(16, 11)}

U85 = _EVERY_FAMILY | {
    "OP_POOL": Register(0x005, {"mode": _choice(0, 3, "MAX AVERAGE REDUCE_SUM SUM NONE MIN ARGMAX_X ARGMAX_Y")}),
    "OP_ELEMENTWISE": Register(0x006, {"mode": _U85_ELEMENTWISE}),
    "OP_RESIZE": Register(0x007, {"mode": _choice(0, 2, "BILINEAR REPLICATE NEAREST")}),
    "OP_BRANCH": Register(PAYLOAD + 0x100),
    "IFM_PRECISION": Register(0x105, _INPUT | _STORAGE),
    "IFM2_PRECISION": Register(0x185, _INPUT | _STORAGE),
    "OFM_PRECISION": Register(
        0x114,
        _OUTPUT
        | _STORAGE
        | {"reversed": _choice(9, 2, "NONE H W C"), "order": _choice(11, 3, "HWC WHC HCW WCH", CHW=6, CWH=7)},
    ),
    "IFM_BROADCAST": Register(0x108, _BROADCAST),
    "IFM2_BROADCAST": Register(0x180, _BROADCAST),
    "ACC_FORMAT": Register(
        0x124,
        {
            "is_wide": Field(0, 1),
            "start": _choice(4, 2, "ZERO KEPT IFM2"),
            "end": _choice(6, 1, "WRITTEN KEPT"),
            "microblock": _choice(8, 3, "1x1 1x2 1x4 2x2 2x4 4x4"),
        },
    ),
    "ACTIVATION": Register(0x125, {"function": _U85_ACTIVATIONS, "table": Field(5, 3), "wraps": Field(12, 1)}),
    **_run(0x12A, "RESIZE_X_SCALE_N_M1 RESIZE_Y_SCALE_N_M1 RESIZE_X_OFFSET RESIZE_Y_OFFSET"),
    "WEIGHT_FORMAT": Register(0x12E, {"is_fast": Field(0, 1), "is_sparse": Field(4, 1)}),
    "DMA0_SRC_REGION": Register(0x130, _INDEXED_DMA_SIDE),
    "DMA0_DST_REGION": Register(0x131, _INDEXED_DMA_SIDE),
    "DMA0_IDX_REGION": Register(0x134),
    "OFM_SCALE": Register(PAYLOAD + 0x24, _U85_SCALE | {"rounding": _choice(13, 3, _U85_ROUNDINGS)}),
    "IFM_SCALE": Register(PAYLOAD + 0x25, _U85_INPUT_SCALE),
    "IFM2_SCALE": Register(PAYLOAD + 0x26, _U85_INPUT_SCALE),
    "OP_SCALAR": Register(PAYLOAD + 0x27, {"value": Field(16, 32)}),
    **_run(PAYLOAD + 0x33, "DMA0_SRC_STRIDE0 DMA0_SRC_STRIDE1 DMA0_DST_STRIDE0 DMA0_DST_STRIDE1"),
    **_run(PAYLOAD + 0x37, "DMA0_IDX DMA0_IDX_MAX DMA0_IDX_SKIP1"),
    **_run(PAYLOAD + 0x92, "WEIGHT2_BASE WEIGHT2_LENGTH WEIGHT3_BASE WEIGHT3_LENGTH"),
    "RESIZE_X_STEP": Register(PAYLOAD + 0x96, _RESIZE_STEP),
    "RESIZE_Y_STEP": Register(PAYLOAD + 0x97, _RESIZE_STEP),
}
