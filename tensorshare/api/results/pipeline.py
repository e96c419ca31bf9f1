"""`ts.pipeline_schedule`, which plays one iteration of Megatron-LM's plain or interleaved 1F1B schedule."""

from collections import deque

from tensorshare.core.arguments import check_pipeline, check_positive
from tensorshare.core.table import Table

_COLUMNS = dict.fromkeys(("stage", "chunk", "microbatch"), "int64")
_COLUMNS |= {"direction": "str", "start": "float64", "end": "float64"}

# A pass is given by whether it is forward, its chunk's position in the whole model, and its microbatch.
_Pass = tuple[bool, int, int]


class PipelineSchedule(Table):
    """A table with a row for each forward and backward pass in one iteration of a pipeline.

    Times are in the unit in which `forward` and `backward` were given.

    Attributes:
        iteration: The time from the first pass's start to the last one's end.
        idle_share: The share of that time for which each stage is idle, known as the bubble.

    Example:
        >>> schedule = ts.pipeline_schedule(stages=2, microbatches=4)
        >>> schedule.to_frame().query("stage == 0")
    """

    def __init__(self, stages: int, microbatches: int, chunks: int, forward: float, backward: float) -> None:
        self.stages, self.microbatches, self.chunks = stages, microbatches, chunks
        queues, free_at = [self._order(stage) for stage in range(stages)], [0.0] * stages
        ends: dict[_Pass | None, float] = {None: 0.0}
        rows = []
        while any(queues):
            for stage, queue in enumerate(queues):
                while queue and (needed := self._prerequisite(queue[0])) in ends:
                    is_forward, place, microbatch = done = queue.popleft()
                    start = max(free_at[stage], ends[needed])
                    ends[done] = free_at[stage] = start + (forward if is_forward else backward) / chunks
                    values = (
                        stage,
                        place // stages,
                        microbatch,
                        "forward" if is_forward else "backward",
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
        """Return a stage's passes: some forward ones to warm up, then forward and backward in turn."""
        stages, chunks, total = self.stages, self.chunks, self.microbatches * self.chunks
        later = stages - stage - 1
        warm_up = min(total, later if chunks == 1 else 2 * later + (chunks - 1) * stages)

        def nth(n: int, is_forward: bool) -> _Pass:
            group, (chunk, member) = n // (stages * chunks), divmod(n % (stages * chunks), stages)
            return (
                is_forward,
                (chunk if is_forward else chunks - 1 - chunk) * stages + stage,
                group * stages + member,
            )

        order = deque(nth(n, True) for n in range(warm_up))
        for n in range(total):
            order += [nth(n + warm_up, True)] * (n + warm_up < total) + [nth(n, False)]
        return order

    def _prerequisite(self, this_pass: _Pass) -> _Pass | None:
        """Return the pass whose output this one needs, or None for a microbatch's first forward pass."""
        is_forward, place, microbatch = this_pass
        if is_forward:
            return (True, place - 1, microbatch) if place else None
        last = place == self.stages * self.chunks - 1
        return last, place + (not last), microbatch


def pipeline_schedule(
    stages: int = 4, microbatches: int = 8, chunks: int = 1, forward: float = 1.0, backward: float = 2.0
) -> PipelineSchedule:
    """Compute when each stage of a pipeline would work on each microbatch, if sending took no time.

    Args:
        stages: The number of stages.
        microbatches: The number of microbatches in an iteration.
        chunks: The number of chunks of the model on each stage. More than 1 gives the interleaved schedule.
        forward, backward: The time that a stage takes for one microbatch, over all of its chunks.

    Example:
        >>> schedule = ts.pipeline_schedule(stages=4, microbatches=8)
        >>> schedule.iteration, round(schedule.idle_share, 2)
        (33.0, 0.27)
    """
    check_pipeline(stages, microbatches, chunks)
    check_positive(forward=forward, backward=backward)
    return PipelineSchedule(int(stages), int(microbatches), int(chunks), forward, backward)
