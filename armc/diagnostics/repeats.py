"""Weights that a program stores more than once, since each delegate holds its own."""

import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from armc.backends.place import Placement
from armc.ir.module import Module
from armc.ops.convolution import Conv

Fingerprints = Mapping[str, tuple[int, int]]  # by the name of a node: a checksum of its weights, and their number
_LEAST_TABLE = 256


def fingerprints(module: Module) -> Fingerprints:
    """Of the float module, in which the uses of a layer have not yet been equalized or rounded apart."""
    found = {}
    for node in module.nodes():
        tables = [x.example for x in node.inputs if x.is_constant and x.is_float and x.size >= _LEAST_TABLE]
        for weight in [node.op.weight] if isinstance(node.op, Conv) else tables[:1]:
            found[node.name] = zlib.crc32(weight.contiguous().numpy().data), weight.numel()
    return found


def repeated_weights(placements: Sequence[Placement], known: Fingerprints) -> Iterator[dict[str, int]]:
    """For each method, the number of weights of each layer that an earlier delegate holds too."""
    stored: set[tuple[int, int]] = set()
    for placement in placements:
        repeated = Counter[str]()
        for region in placement.regions:
            own = {known[node.name]: node for node in region.nodes if node.name in known and node.origins}
            for (_, count), origin in ((key, node.origins[0]) for key, node in own.items() if key in stored):
                repeated[origin.module or origin.source or origin.operator] += count
            stored.update(own)
        yield dict(repeated.most_common())
