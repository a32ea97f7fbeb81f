"""Asks the autoscaler for the nodes of slots that have no room yet.

A pending placement group is demand that needs no process, holds a whole team, and ends with the job however that ends.
"""

from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group

from msdf.search.capacity import Slot


class Demand:
    def __init__(self, slot: Slot) -> None:
        self.slot = slot
        self._groups: list[PlacementGroup] = []

    def ask_for(self, slots: int, selector: dict[str, str] | None = None) -> None:
        while len(self._groups) > max(slots, 0):
            remove_placement_group(self._groups.pop())
        while len(self._groups) < slots:
            selectors = [selector] * self.slot.workers if selector else None
            self._groups.append(
                placement_group([self.slot.resources] * self.slot.workers, bundle_label_selector=selectors)
            )
