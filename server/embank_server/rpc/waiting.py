"""Room for calls that may wait for long: for a version, or for the store's lock.

Each kind gets a third of the limits, so that other calls are still answered, and shares it by the
rule of `transport/ledger.py`. That rule is fair only while room keeps coming free. A version may
never come, and a dozen connections that each took half of the rest would leave nothing. So a call
that finds no room to wait for one displaces calls of the connection that holds the most. Writes
keep their place, since one that has begun cannot be called off.
"""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import AsyncIterator, Hashable, Mapping
from dataclasses import dataclass
from typing import Literal

from embank_server.errors import no_room
from embank_server.limits import Limits
from embank_server.transport.interface import Message
from embank_server.transport.ledger import Charge, Pool

Wait = Literal["waiters", "writers"]


@dataclass(eq=False)
class _Place:
    charges: list[Charge]
    timeout: asyncio.Timeout
    lost_to: str | None = None  # The overload for which it was displaced.

    def release(self) -> None:
        for charge in self.charges:
            charge.release()


_Places = dict[Hashable, dict[_Place, None]]  # By connection, oldest first.


class WaitingRoom:
    """Belongs to the event loop."""

    def __init__(self, among: Wait, limits: Limits, shares: Mapping[int, float]) -> None:
        self._displaces, self._shares = among == "waiters", shares
        self._pools = {
            among: Pool(max(limits.max_queued_requests // 3, 1), shares),
            f"{among}' bytes": Pool(limits.max_queued_bytes // 3, shares, lone_fits=True),
        }
        # By caller. A named caller displaces only its own calls.
        self._places: defaultdict[int, _Places] = defaultdict(dict)

    @contextlib.asynccontextmanager
    async def holding(self, message: Message, size_bytes: int) -> AsyncIterator[None]:
        """Raises if the call gets no place, or loses it."""
        connection, caller = message.connection_id, message.caller
        rivals = self._places[caller if caller in self._shares else 0]
        place = _Place([], asyncio.timeout(None))
        try:
            for (overload, pool), amount in zip(self._pools.items(), (1, size_bytes), strict=True):
                place.charges.append(charge := Charge(pool, connection, caller))
                while not charge.grow(amount):
                    held = pool.by_connection
                    heaviest = max(rivals, key=held.__getitem__, default=connection)
                    if not self._displaces or held[heaviest] <= held[connection] + amount:
                        raise no_room(overload)
                    loser = next(reversed(rivals[heaviest]))
                    _leave(rivals, heaviest, loser)
                    loser.lost_to = overload
                    loser.timeout.reschedule(0)
            rivals.setdefault(connection, {})[place] = None
            async with place.timeout:
                yield
        except TimeoutError:
            if place.lost_to is None:
                raise
            raise no_room(place.lost_to) from None
        finally:
            _leave(rivals, connection, place)


def _leave(rivals: _Places, connection: Hashable, place: _Place) -> None:
    place.release()
    if (own := rivals.get(connection)) is not None:
        own.pop(place, None)
        if not own:
            del rivals[connection]
