"""Divides the ring's memory among trainers so that none can starve another.

Each trainer has two slots of its own, one of which is never lent, so it can always go on. Anything more comes
from half of what is left, in equal parts; the other half stays open for newcomers and holds kept runs. A
shared slot is charged to every trainer that holds it, so the charges are never less than the real use.
"""

from dataclasses import dataclass

from ringfeed_shared.errors import MemoryBudgetError
from ringfeed_shared.sizes import format_size


@dataclass(eq=False, slots=True)
class Account:
    slot: int  # The size of a slot that fits one batch.
    busy: int = 0  # Bytes that come back as long as the trainer reads on.
    lent: int = 0  # Bytes that it may keep for ever.

    def extra(self, busy: int = 0, lent: int = 0) -> int:
        """The charge beyond its own two slots, after a change."""
        return max(0, self.lent + lent + max(self.slot, self.busy + busy) - 2 * self.slot)


class Budget:
    def __init__(self, total: int) -> None:
        self.total = total
        self.reserved = 0
        self.extra = 0
        self._accounts = 0

    def open(self, slot: int) -> Account:
        free = self.total - self.reserved - self.extra
        if 2 * slot > free:
            raise MemoryBudgetError(
                f"This trainer needs {format_size(2 * slot)} for two batches, but {format_size(max(free, 0))} "
                f"of the ring's {format_size(self.total)} is free, with {self._accounts} other trainers. "
                "Raise the daemon's --memory, or lower batch_size."
            )
        self.reserved += 2 * slot
        self._accounts += 1
        return Account(slot)

    def close(self, account: Account) -> None:
        self.reserved -= 2 * account.slot
        self.extra -= account.extra()
        self._accounts -= 1

    def widen(self, account: Account, slot: int) -> None:
        """Batches of no fixed size have turned out to need slots of this size."""
        if slot > account.slot:
            self.extra -= account.extra()
            self.reserved += 2 * (slot - account.slot)
            account.slot = slot
            self.extra += account.extra()

    def share(self, account: Account) -> int:
        """The most that the trainer may hold at once."""
        return 2 * account.slot + self._pool() // self._accounts

    def room(self, account: Account) -> int:
        """The size of the largest further slot that it may take."""
        allowed = self._allowed_extra(account)
        return max(2 * account.slot + allowed - account.lent, account.slot) - account.busy

    def may_lend(self, account: Account, size: int) -> bool:
        return account.extra(-size, size) <= self._allowed_extra(account)

    def charge(self, account: Account, busy: int = 0, lent: int = 0) -> None:
        self.extra += account.extra(busy, lent) - account.extra()
        account.busy += busy
        account.lent += lent

    def _pool(self) -> int:
        return max(self.total - self.reserved, 0) // 2

    def _allowed_extra(self, account: Account) -> int:
        pool, extra = self._pool(), account.extra()
        return max(extra, min(pool // self._accounts, pool - self.extra + extra))
