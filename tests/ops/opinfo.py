"""PyTorch's own samples for each operator. `python -m tests.ops.opinfo [NAME...]` runs them all, and counts."""

import argparse
import functools
import warnings
from collections import Counter
from dataclasses import dataclass

import torch
from torch.utils import _pytree as pytree

from armc import native
from tests.steps import outcome
from tests.support import NPUS, Function

# The steps that an operator may be off, by how often it rounds. F. is torch.nn.functional.
FLOAT_OPERATORS = {
    1: """abs acos acosh asin asinh atan atanh ceil cos cosh erf erfc erfinv exp exp2 expm1 floor frac log log10 log1p
    log2 logit neg reciprocal round rsqrt sigmoid sign sin sinh sqrt tan tanh trunc F.celu F.elu F.gelu F.hardshrink
    F.hardsigmoid F.hardswish F.hardtanh F.leaky_relu F.logsigmoid F.mish F.relu F.relu6 F.selu F.silu F.softplus
    F.softshrink F.softsign F.tanhshrink F.threshold square
    atleast_1d atleast_2d atleast_3d broadcast_to cat chunk clone constant_pad_nd contiguous diagonal expand expand_as
    fill flatten flip fliplr flipud hstack mT movedim narrow permute ravel repeat reshape reshape_as roll rot90 select
    select_scatter slice slice_scatter split split_with_sizes squeeze stack t tensor_split tile transpose tril triu
    unbind unflatten unfold unsqueeze view view_as vstack zeros_like ones_like full_like new_zeros new_ones new_full
    F.channel_shuffle F.pad F.pixel_shuffle F.pixel_unshuffle F.unfold F.embedding
    gather index_copy index_put index_select take_along_dim repeat_interleave __getitem__
    as_strided msort median kthvalue amax amin aminmax argmax argmin max min F.upsample_nearest
    clamp clamp_max clamp_min masked_fill maximum minimum where eq ge gt le lt ne all any""",
    2: """add sub rsub mul mean sum cumsum dot mv mm bmm matmul outer inner tensordot F.avg_pool1d F.avg_pool2d
    F.adaptive_avg_pool1d F.adaptive_avg_pool2d F.prelu softmax F.max_pool1d F.max_pool2d F.max_pool3d
    F.adaptive_max_pool1d F.adaptive_max_pool2d F.adaptive_max_pool3d index_add remainder fmod floor_divide hypot""",
    4: """F.avg_pool3d F.adaptive_avg_pool3d addmm addmv baddbmm addcmul einsum lerp F.linear F.conv1d F.conv2d
    F.conv3d F.conv_transpose1d F.embedding_bag atan2
    F.conv_transpose2d F.conv_transpose3d F.interpolate F.upsample_bilinear F.glu log_softmax logsumexp
    true_divide std var std_mean var_mean linalg.vector_norm F.normalize F.cosine_similarity
    F.batch_norm F.group_norm F.instance_norm F.layer_norm F.rms_norm F.scaled_dot_product_attention""",
    8: "addcdiv pow",
}
INTEGER_OPERATORS = """abs add sub mul neg div floor_divide remainder fmod maximum minimum clamp eq ge gt le lt ne
    where sum
    cumsum amax amin bitwise_and bitwise_or bitwise_xor bitwise_not bitwise_left_shift bitwise_right_shift cat flip
    permute gather index_put float bool F.one_hot sort index_add"""
BOOLEAN_OPERATORS = "logical_and logical_or logical_xor logical_not all any where cat flip permute expand sum float eq"
# After the first, these operators' tensors are weights.
WITH_WEIGHTS = ("conv", "linear", "norm", "prelu")


@dataclass(frozen=True)
class Row:
    name: str
    dtype: torch.dtype
    steps: int

    def __str__(self):
        return f"{self.name}-{str(self.dtype).removeprefix('torch.')}"


ROWS = [
    *(Row(name, torch.float32, steps) for steps, names in FLOAT_OPERATORS.items() for name in names.split()),
    *(Row(name, torch.int64, 1) for name in INTEGER_OPERATORS.split()),
    *(Row(name, torch.bool, 1) for name in BOOLEAN_OPERATORS.split()),
]


@functools.cache
def _database():
    with warnings.catch_warnings(action="ignore"):
        from torch.testing._internal.common_methods_invocations import op_db
    return op_db


def samples(row):
    """Each as a module and its inputs."""
    found = []
    for info in (info for info in _database() if info.name == row.name.replace("F.", "nn.functional.")):
        if row.dtype in info.supported_dtypes("cpu"):
            torch.manual_seed(0)
            found += [_as_module(row, info, sample) for sample in info.sample_inputs("cpu", row.dtype)]
    # armc takes no empty input, so such samples would only count as refused.
    found = [(module, inputs) for module, inputs in found if all(x.numel() for x in inputs)]
    assert found, f"OpInfo has no samples for {row}"
    return found


def _as_module(row, info, sample):
    leaves, structure = pytree.tree_flatten(((sample.input, *sample.args), sample.kwargs))
    places = [at for at, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
    if row.name == "F.embedding":  # OpInfo gives the table first, and its gradients' options
        return Function(lambda ids: torch.nn.functional.embedding(ids, sample.input.detach())), (sample.args[0],)
    places = places[:1] if any(word in row.name for word in WITH_WEIGHTS) else places
    op = getattr(torch.nn.functional, row.name[2:], info.op) if row.name.startswith("F.") else info.op

    def function(*inputs):
        given = dict(zip(places, inputs, strict=True))
        own = [
            given[at] if at in given else leaf.clone() if isinstance(leaf, torch.Tensor) else leaf
            for at, leaf in enumerate(leaves)
        ]
        args, kwargs = pytree.tree_unflatten(own, structure)
        return op(*args, **kwargs)

    return Function(function), tuple(leaves[at].detach().clone() for at in places)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--target", action="append")
    parser.add_argument("--most", type=int, help="samples of each operator, evenly spaced")
    args = parser.parse_args()
    counts = {target: Counter() for target in args.target or NPUS}
    torch.set_num_threads(1)
    with native.helpers(), warnings.catch_warnings(action="ignore"):
        for row in (row for row in ROWS if not args.names or row.name in args.names):
            found, own = list(enumerate(samples(row))), Counter()
            for index, (module, inputs) in found[:: -(-len(found) // (args.most or len(found)))]:
                for target, count in counts.items():
                    try:
                        result = outcome(module, inputs, target, row.steps)
                    except Exception as error:
                        result = "failed"
                        print(
                            f"FAILED {row} {index} {target} {[tuple(x.shape) for x in inputs]}: {error}".replace(
                                "\n", " "
                            )
                        )
                    count[result] += 1
                    own[result] += 1
            print(row, dict(own), flush=True)
    for target, count in counts.items():
        print(target, dict(count))
    raise SystemExit(any(count["failed"] for count in counts.values()))


if __name__ == "__main__":
    main()
