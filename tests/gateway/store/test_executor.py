"""Store work that calls share."""

import asyncio
from contextlib import closing

from gateway.store.executor import StoreExecutor


def test_a_batch_is_one_tenants_and_has_one_outcome_and_leaves_out_stopped_calls():
    batches = []

    def work(tenant, items):
        batches.append((tenant, items))
        if "bad" in items:
            raise OSError("away")
        return [item.upper() for item in items]

    async def calls(executor, *wanted):
        tasks = [asyncio.create_task(executor.run_batched(work, *each, writes=True)) for each in wanted]
        await asyncio.sleep(0)
        tasks[1].cancel()
        outcomes = await asyncio.gather(*tasks, return_exceptions=True)
        return [each if isinstance(each, str) else type(each) for each in outcomes]

    async def main():
        with closing(StoreExecutor(None)) as executor:
            first = await calls(executor, ("a", "bad"), ("a", "stopped"), ("a", "x"), ("b", "y"))
            return first, await calls(executor, ("a", "p"), ("a", "stopped"), ("a", "q"))

    stopped = asyncio.CancelledError
    assert asyncio.run(main()) == ([OSError, stopped, OSError, "Y"], ["P", stopped, "Q"])
    assert batches == [("a", ["bad", "x"]), ("b", ["y"]), ("a", ["p", "q"])]
