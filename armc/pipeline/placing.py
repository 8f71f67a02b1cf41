"""On a board, the weights go to the vendor's default place, or to the next that has room for them."""

from dataclasses import replace

from armc.options import Options
from armc.pipeline.assembling import price
from armc.pipeline.choosing import Chosen, GatesOf, choose
from armc.pipeline.journal import Journal
from armc.pipeline.preparing import Prepared
from armc.report.board_fit import fits
from armc.report.gates import Gates


def choose_with_place(
    prepared: Prepared, options: Options, gates: Gates, gates_of: GatesOf, journal: Journal
) -> tuple[Chosen, Options]:
    """The build, and the options that it was made with. If no place has room, it stays in the first."""
    chosen = choose(prepared, options, gates, gates_of, journal)
    first = options.setup
    if not first or not first.later_places:
        return chosen, options
    memory = price(chosen.built, prepared, options).memory_for(options.as_firmware)
    if fits(first, memory, gates.memory_limits, as_firmware=options.as_firmware):
        return chosen, options
    for place in first.later_places:
        other = replace(options, board=replace(first.board, weights=[place]), max_sram=gates.max_sram)
        assert other.setup
        if fits(other.setup, memory, gates.memory_limits, as_firmware=options.as_firmware):
            prepared.source.model.remarks.note(
                f"the weights are in {other.setup.weights.name}, since there is no room in {first.weights.name}"
            )
            return choose(prepared, other, gates, gates_of, journal), other
    return chosen, options
