"""Rough costs, by which trades are ranked. What a build really costs is asked of Vela."""

from collections.abc import Mapping
from dataclasses import dataclass

from armc.ir.graph import Node
from armc.options import Options
from armc.quantization.channels import ChannelLink

_BYTES_OF_A_CHANNEL = 10  # its scale and its bias
_COMPRESSED = 0.6  # bytes of a weight


@dataclass(frozen=True)
class Savings:
    """In shares of the untraded build's figures, each times the weight that the search gives that figure."""

    options: Options
    worth: Mapping[str, float]  # of one byte of flash, one cycle, and one byte of SRAM
    largest_tensor: int

    @property
    def _macs(self) -> int:
        npu = self.options.resolved_target.npu
        return npu.macs * npu.cores if npu else 1

    @property
    def _program_byte(self) -> float:
        is_in_sram = bool(self.options.vela and self.options.vela.weight_memory == "sram")
        return self.worth.get("flash", 0) + self.worth.get("sram", 0) * is_in_sram

    def _fetched(self, layer: Node) -> float:
        """The cycles that one more byte of weights adds."""
        vela = self.options.vela
        if not vela or not self.options.resolved_target.has_slow_flash or vela.weight_memory == "sram":
            return 0
        return float(1 / (1 + (2 * self._computing(layer) / layer.op.weight.numel()) ** 2))

    def _computing(self, node: Node) -> float:
        if node.op.limits or node.op.is_view:  # fused, or free
            return 0
        size = max(x.size for x in (node, *node.inputs) if not x.is_constant)
        is_depthwise = node.op.has_free_weights and node.op.groups > 1
        return max(node.op.products(node) * (14 if is_depthwise else 1), 32 * size) / self._macs

    def cycles(self, node: Node) -> float:
        fetching = node.op.weight.numel() * _COMPRESSED * self._fetched(node) if node.op.has_free_weights else 0
        return float(self._computing(node) + fetching)

    def of_byte(self, layer: Node) -> float:
        """Of its weights, where they are compressed."""
        return (self._program_byte + self.worth.get("cycles", 0) * self._fetched(layer)) * bool(self.options.vela)

    def of_channel(self, link: ChannelLink) -> float:
        nodes = (*link.steps, *link.readers)
        layers = [node for node in nodes if node.op.has_free_weights]
        weights = sum(layer.op.weight.numel() for layer in layers) * (_COMPRESSED if self.options.vela else 1)
        stored = weights + _BYTES_OF_A_CHANNEL * link.width * (len(layers) - len(link.readers))
        size = max(step.size for step in link.steps)
        peak = size * (size / self.largest_tensor) ** 2  # only the largest tensors set it
        cycles = sum(map(self.cycles, nodes))
        total = self._program_byte * stored + self.worth.get("cycles", 0) * cycles + self.worth.get("sram", 0) * peak
        return float(total / link.width)

    def of_sparsity(self, layer: Node) -> float:
        return self.worth.get("cycles", 0) * layer.op.products(layer) / self._macs / 2
