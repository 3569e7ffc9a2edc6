"""The scheduler with no device: `python -m tests.engine.scheduler_costs` prints its cost and its waste."""

import statistics
import time
from array import array
from random import Random

from fmha_serve.core.batch import BatchLimits
from fmha_serve.engine.request import Request
from fmha_serve.engine.sampling_params import SamplingParams
from fmha_serve.engine.scheduler import Scheduler
from fmha_serve.kvcache.allocator import PageAllocator

PAGE, K = 32, 1024
H100_TOKENS = 407_000  # Qwen3-8B in BF16
WORKLOADS = [(256, 0, K, 256), (128, 0, 4 * K, 256), (40, 0, 16 * K, K), (128, 16 * K, 256, 256)]


def submitted(count, shared_len, own_len, output_len, cache_tokens, max_requests=2048, efficient_tokens=K):
    allocator = PageAllocator([cache_tokens // PAGE], PAGE)
    limits, rng = BatchLimits(max_requests, 8192, 40 * K), Random(0)
    scheduler = Scheduler(allocator, limits, efficient_tokens=efficient_tokens)
    shared = rng.randbytes(4 * shared_len)
    for number in range(count):
        tokens = array("i", shared + rng.randbytes(4 * own_len))
        max_len = len(tokens) + output_len
        scheduler.add(Request(number, tokens, SamplingParams(), max_len, frozenset(), allocator.lease()))
    return scheduler


def steps(scheduler):
    """Runs it as the engine does, one step ahead. Yields each step with its CPU seconds in both halves."""
    in_flight = []
    while scheduler.requests:
        started = time.thread_time()
        step = scheduler.schedule()
        scheduled = time.thread_time()
        for request in in_flight:
            scheduler.accept(request, [1])
        in_flight = step.sampled if step else []
        yield step, scheduled - started, time.thread_time() - scheduled


def finished(workload, efficient_tokens=K):
    """Its statistics, and the tokens that it would compute with a cache of any size."""
    count, shared_len, own_len, output_len = workload
    scheduler = submitted(*workload, H100_TOKENS, efficient_tokens=efficient_tokens)
    for _ in steps(scheduler):
        pass
    return scheduler.stats, shared_len + count * (own_len + output_len - 1)


def main():
    for running, waiting in ((256, 0), (256, 10_000), (2560, 0), (2560, 10_000)):
        # Those that wait lack pages, not seats, which is the costlier case.
        scheduler = submitted(running + waiting, 0, 256, 256, running * 512, running + 1)
        costs = []
        for step, *seconds in steps(scheduler):
            if len(step.decodes) == running:
                costs.append(seconds)
            elif costs:
                break
        scheduling, accepting = (1e6 * statistics.mean(each) for each in zip(*costs, strict=True))
        print(
            f"{running} running, {waiting} waiting: schedule {scheduling:.0f} us, accept {accepting:.0f} us"
        )
    for workload in WORKLOADS:
        stats, needed = finished(workload)
        print(
            "{} x ({} shared + {} / {}):".format(*workload),
            f"{stats.num_steps} steps, {stats.num_preemptions} preemptions, "
            f"{stats.num_computed_tokens} tokens computed of {needed} needed",
        )


if __name__ == "__main__":
    main()
