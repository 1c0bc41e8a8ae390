"""One identity's large requests, arriving together, must not take the loop back to back."""

import trio

from mtlsgw.gateway.limits import Accounts
from mtlsgw.settings.model import Limits


async def test_between_two_turns_others_get_as_long_as_the_first_took(autojump_clock):
    accounts, began = Accounts(Limits()), []

    async def work(name):
        await accounts.of(name).take_turn()
        began.append(trio.current_time())
        autojump_clock.jump(0.5)

    async with trio.open_nursery() as tasks:
        for _ in range(3):
            tasks.start_soon(work, "alice")
    await work("alice")  # With none waiting, it does not wait.
    assert began == [0, 1, 2, 2.5]
