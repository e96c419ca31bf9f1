"""`ts.pipeline_schedule`: one iteration of Megatron-LM's 1F1B schedule, plain or interleaved."""

from collections import deque

from tensorshare.core.arguments import check_pipeline, check_positive
from tensorshare.core.table import Table

_COLUMNS = dict.fromkeys(("stage", "chunk", "microbatch"), "int64")
_COLUMNS |= {"direction": "str", "start": "float64", "end": "float64"}

_Pass = tuple[bool, int, int]  # whether it is forward, its place in the model, and its microbatch


class PipelineSchedule(Table):
    """A row for each pass.

    Attributes:
        iteration: From the first pass's start to the last one's end.
        idle_share: Of that, on each stage: the bubble.
    """

    def __init__(self, stages: int, microbatches: int, chunks: int, forward: float, backward: float) -> None:
        self.stages, self.microbatches, self.chunks = stages, microbatches, chunks
        queues, free_at = [self._order(stage) for stage in range(stages)], [0.0] * stages
        ends: dict[_Pass | None, float] = {None: 0.0}
        rows = []
        while any(queues):
            for stage, queue in enumerate(queues):
                while queue and (needed := self._before(queue[0])) in ends:
                    ahead, place, microbatch = done = queue.popleft()
                    start = max(free_at[stage], ends[needed])
                    ends[done] = free_at[stage] = start + (forward if ahead else backward) / chunks
                    values = (
                        stage,
                        place // stages,
                        microbatch,
                        "forward" if ahead else "backward",
                        start,
                        ends[done],
                    )
                    rows.append(dict(zip(_COLUMNS, values, strict=True)))
        self.iteration = max(free_at)
        self.idle_share = max(0.0, 1 - microbatches * (forward + backward) / self.iteration)
        heading = (
            f"{'Interleaved' if chunks > 1 else 'Plain'} 1F1B, computed: an iteration takes "
            f"{self.iteration:g}, and each stage is idle for {self.idle_share:.1%} of it"
        )
        super().__init__(heading, _COLUMNS, sorted(rows, key=lambda row: (row["stage"], row["start"])))

    def _order(self, stage: int) -> deque[_Pass]:
        """Some forward passes to warm up, then one forward and one backward in turn."""
        stages, chunks, total = self.stages, self.chunks, self.microbatches * self.chunks
        later = stages - stage - 1
        lead = min(total, later if chunks == 1 else 2 * later + (chunks - 1) * stages)

        def nth(n: int, ahead: bool) -> _Pass:
            group, (chunk, member) = n // (stages * chunks), divmod(n % (stages * chunks), stages)
            return ahead, (chunk if ahead else chunks - 1 - chunk) * stages + stage, group * stages + member

        order = deque(nth(n, True) for n in range(lead))
        for n in range(total):
            order += [nth(n + lead, True)] * (n + lead < total) + [nth(n, False)]
        return order

    def _before(self, of: _Pass) -> _Pass | None:
        ahead, place, microbatch = of
        if ahead:
            return (True, place - 1, microbatch) if place else None
        last = place == self.stages * self.chunks - 1
        return last, place + (not last), microbatch


def pipeline_schedule(
    stages: int = 4, microbatches: int = 8, chunks: int = 1, forward: float = 1.0, backward: float = 2.0
) -> PipelineSchedule:
    """When each stage would work on each microbatch, if sending took no time.

    Args:
        chunks: Of the model on each stage. More than 1 is the interleaved schedule.
        forward, backward: The time that a stage takes for one microbatch, over all of its chunks.
    """
    check_pipeline(stages, microbatches, chunks)
    check_positive(forward=forward, backward=backward)
    return PipelineSchedule(int(stages), int(microbatches), int(chunks), forward, backward)
