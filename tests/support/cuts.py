"""Forced cuts in a store, without a gateway."""

from contextlib import closing

from gateway.state.cuts import ForcedCuts
from gateway.store.executor import StoreExecutor
from gateway.tasks import TaskSet


def stored_cuts(database, chain, terms):
    return ForcedCuts(database, None, None, None).along(chain, lambda: terms)


async def store_cut(database, history, terms, depth, tenant, began_s):
    with closing(StoreExecutor(database)) as executor:
        cuts = ForcedCuts(database, executor, tasks := TaskSet(), lambda *_: None)
        await cuts.remember(history, terms, depth, tenant, began_s)
        await tasks.close(grace_s=60)
