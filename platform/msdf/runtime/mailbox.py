"""The actor between the driver and the workers: one queue of orders, and each running trial's messages."""

import asyncio
import time
from collections import defaultdict, deque
from dataclasses import dataclass
from typing import Any

Message = dict[str, Any]
WAIT = "wait"
_LONGEST_WAIT_S = 20  # a worker's team mates wait in a collective call, which must not time out
_LONGEST_TICK_S = 2.0  # a longer gap between the driver's questions means that the machine was frozen, workers too


@dataclass(frozen=True)
class Parts:
    """What the driver needs to end a slot."""

    workers: list[bytes]  # pickled actor handles
    placement_group: Any


@dataclass
class _Slot:
    parts: Parts
    device: str
    trial: int | None = None
    share_done: float = 0.0
    silent_s: float = 0.0
    parcel: Any = None
    answer: asyncio.Future[bool] | None = None


class Mailbox:
    """Holds orders as bytes and parcels as references, so it needs none of their imports or memory."""

    def __init__(self) -> None:
        self._slots: dict[int, _Slot] = {}
        self._orders: deque[tuple[int, Any]] = deque()
        self._messages: dict[int, deque[Message]] = defaultdict(deque)
        self._changed = asyncio.Event()
        self._slots_wanted = float("inf")
        self._retiring: set[int] = set()
        self._newest_slot = -1
        self._closed = False
        self._asked = time.monotonic()

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    def _slot_of(self, trial: int) -> _Slot | None:
        return next((slot for slot in self._slots.values() if slot.trial == trial), None)

    # Called by workers.

    async def announce(self, slot: int, parts: Parts, device: str) -> None:
        self._slots[slot] = _Slot(parts, device)
        self._newest_slot = max(self._newest_slot, slot)

    async def next_order(self, slot: int) -> Any:
        """An order, WAIT, or None when the slot should exit."""
        while slot in self._slots and not (self._closed or slot in self._retiring):
            if self._orders:
                mine = self._slots[slot]
                mine.trial, order = self._orders.popleft()
                mine.share_done, mine.silent_s = 0.0, 0.0
                return order
            if len(self._slots) > self._slots_wanted:
                break
            try:
                await asyncio.wait_for(self._changed.wait(), _LONGEST_WAIT_S)
            except TimeoutError:
                return WAIT
        self._slots.pop(slot, None)
        return None

    async def tell(self, slot: int, message: Message, parcel: Any) -> bool:
        mine = self._slots.get(slot)
        if mine is None or mine.trial is None or self._closed:
            return False
        mine.parcel, mine.answer = parcel, asyncio.get_running_loop().create_future()
        self._messages[mine.trial].append(message)
        self._notify()
        return await mine.answer

    async def heartbeat(self, slot: int, share_done: float) -> None:
        if mine := self._slots.get(slot):
            mine.share_done, mine.silent_s = share_done, 0.0

    # Called by stand-ins.

    async def next_message(self, trial: int) -> Message:
        while not self._closed:
            if self._messages[trial]:
                return self._messages[trial].popleft()
            await self._changed.wait()
        return {"kind": "closed"}

    # Called by the driver.

    async def submit(self, trial: int, order: Any) -> None:
        self._orders.append((trial, order))
        self._notify()

    async def parcel(self, trial: int) -> Any:
        slot = self._slot_of(trial)
        return slot and slot.parcel

    async def answer(self, trial: int, goes_on: bool) -> None:
        if not goes_on:
            self._messages.pop(trial, None)
        if slot := self._slot_of(trial):
            answer, slot.answer, slot.parcel, slot.silent_s = slot.answer, None, None, 0.0
            slot.trial = trial if goes_on else None
            if answer:
                answer.set_result(goes_on)

    async def drop(self, slot: int, message: Message) -> list[Parts]:
        """Forget a slot, ending its trial with `message`."""
        gone = self._slots.pop(slot, None)
        if gone is None:
            return []
        if gone.trial is not None:
            self._messages[gone.trial].append(message)
        if gone.answer and not gone.answer.done():
            gone.answer.set_result(False)
        self._notify()
        return [gone.parts]

    async def drop_slot_of(self, trial: int, message: Message) -> None:
        for number in [number for number, slot in self._slots.items() if slot.trial == trial]:
            await self.drop(number, message)

    async def came_up_since(self, slot: int) -> bool:
        """Whether this slot or a later one has ever been up."""
        return self._newest_slot >= slot

    async def status(self, slots_wanted: int, retiring: set[int]) -> dict[int, dict[str, Any]]:
        """Each slot that is up. Idle ones that are retiring, or beyond `slots_wanted`, are told to exit."""
        if (slots_wanted, retiring) != (self._slots_wanted, self._retiring):
            self._slots_wanted, self._retiring = slots_wanted, retiring
            self._notify()
        before, self._asked = self._asked, time.monotonic()
        for slot in self._slots.values():
            if slot.trial is not None and not slot.answer:
                slot.silent_s += min(self._asked - before, _LONGEST_TICK_S)
        return {
            number: {
                "trial": slot.trial,
                "device": slot.device,
                "share_done": slot.share_done,
                "silent_s": slot.silent_s,
            }
            for number, slot in self._slots.items()
        }

    async def close(self) -> list[Parts]:
        """Idle slots exit by themselves. Returns the parts of the busy ones."""
        self._closed = True
        self._notify()
        return [slot.parts for slot in self._slots.values() if slot.trial is not None]
