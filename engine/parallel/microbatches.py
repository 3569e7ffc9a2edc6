"""Cuts a step into parts that the stages of a pipeline can work on at the same time. No torch."""

from fmha_serve.engine.request import Request
from fmha_serve.engine.scheduler import Chunk, Step

MIN_PROMPT_TOKENS = 256
"""Prompts are cut no finer than this, since every part reads all of a stage's weights."""


class Lanes:
    """A decode stays in its lane, so a lane's next part waits only for its own last one."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._lane_of: dict[Request, int] = {}

    def split(self, step: Step) -> list[Step]:
        """For a step with no drafts. Prompts keep their order: one may read the pages of another."""
        lanes = [Step([], []) for _ in range(self._count)]
        for request in sorted(step.decodes, key=lambda each: each not in self._lane_of):
            own = self._lane_of.get(request)
            lane = min(lanes, key=lambda each: len(each.decodes)) if own is None else lanes[own]
            lane.decodes.append(request)
        self._lane_of = {request: at for at, lane in enumerate(lanes) for request in lane.decodes}

        total = sum(end - start for _, start, end in step.chunks)
        size, dealt = -(-total // max(1, min(self._count, total // MIN_PROMPT_TOKENS))), 0
        for request, start, end in step.chunks:
            while start < end:
                length = min(end - start, size - dealt % size)
                lanes[dealt // size].chunks.append(Chunk(request, start, start + length))
                start, dealt = start + length, dealt + length
        return [lane for lane in lanes if lane.decodes or lane.chunks]
