"""Tests of `RequestBatcher`, with a mock search."""

import asyncio

import pytest

from soda_jax.serving.batcher import RequestBatcher


def process_requests(process_batch, requests, keys):
    """Enqueue all `requests` before a worker starts, and return their results or exceptions."""

    async def gather_outcomes():
        batcher = RequestBatcher(process_batch, max_queue_size=len(requests), max_batch_size=4)
        futures = list(map(batcher.submit_request, requests, keys, strict=True))
        with batcher.run_workers():
            return await asyncio.gather(*futures, return_exceptions=True)

    return asyncio.run(gather_outcomes())


def test_batcher_groups_equal_keys_and_alternates_between_them():
    batches = []

    def record_batch(requests):
        batches.append(requests)
        return requests

    keys = ["a", "b", "a", "a", "a", "a", None, None]
    assert process_requests(record_batch, range(8), keys) == list(range(8))
    assert batches == [[0, 2, 3, 4], [1], [6], [7], [5]]


@pytest.mark.parametrize("error_type", [ValueError, MemoryError, StopIteration, SystemExit])
def test_batcher_fails_only_the_request_that_raises(error_type):
    def reject_two(requests):
        if 2 in requests:
            raise error_type
        return requests

    outcomes = process_requests(reject_two, range(6), ["a"] * 6)
    error = outcomes.pop(2)
    assert isinstance(error.__cause__ or error, error_type)
    assert outcomes == [0, 1, 3, 4, 5]


def test_submit_request_rejects_request_beyond_queue_size():
    async def submit_twice():
        batcher = RequestBatcher(list, max_queue_size=1)
        batcher.submit_request(0)
        with pytest.raises(asyncio.QueueFull):
            batcher.submit_request(1)

    asyncio.run(submit_twice())
