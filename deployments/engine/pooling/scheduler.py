"""Chooses the texts of each step. No torch."""

from collections import deque
from dataclasses import dataclass, field

from deployments.protocol import TokenizedText


@dataclass(eq=False)
class Job:
    """The texts of one request."""

    texts: list[TokenizedText]
    waiting: list[int] = field(init=False)  # rows not yet scheduled; the last goes next

    def __post_init__(self) -> None:
        # Texts of like length follow each other, so that a step which pads has little to add.
        self.waiting = sorted(range(len(self.texts)), key=lambda row: len(self.texts[row]))


class PoolingScheduler:
    """Requests take turns, a text at a time, so that a short one never waits for the whole of a long list."""

    def __init__(self, step_tokens: int, max_requests: int) -> None:
        self._step_tokens = step_tokens
        self._max_requests = max_requests
        self._jobs: deque[Job] = deque()  # those with waiting texts

    @property
    def num_waiting(self) -> int:
        return sum(len(job.waiting) for job in self._jobs)

    def add(self, job: Job) -> None:
        self._jobs.append(job)

    def remove(self, job: Job) -> None:
        if job in self._jobs:
            self._jobs.remove(job)

    def schedule(self) -> list[tuple[Job, int]]:
        """Each text as its job and its row. A text of more than `step_tokens` gets a step to itself."""
        step: list[tuple[Job, int]] = []
        turns = deque(self._jobs.popleft() for _ in range(min(len(self._jobs), self._max_requests)))
        tokens = 0
        while turns:
            job = turns[0]
            tokens += len(job.texts[job.waiting[-1]])
            if step and tokens > self._step_tokens:
                break
            step.append((job, job.waiting.pop()))
            turns.popleft()
            if job.waiting:
                turns.append(job)
        served = {job for job, _ in step}
        self._jobs.extendleft(job for job in reversed(turns) if job not in served)
        self._jobs.extend(job for job in turns if job in served)
        return step
