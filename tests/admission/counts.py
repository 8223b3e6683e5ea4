"""A server that is only numbers."""

from dataclasses import dataclass

from fusedpool import AdmissionBudget, Forecaster, PoolShape, Request

HUGE = 10**9


@dataclass
class Numbers:
    free: dict
    page_size: int = 1
    slots_per_request: int = 0
    capacity: int = 100_000

    @property
    def pools(self):
        units = {"full": (1, 0, 0), "window": (0, 1, 0), "unified": (1, 0, 500)}
        return {name: PoolShape(self.capacity, *units[name]) for name in self.free}

    def spare(self, pool, wanted):
        return self.free[pool]


def running(length, left, *, written=0, certain=False, **more):
    return Request(length, left, length, written, certain, **more)


def taught(*lengths, stopped=True, **options):
    """A forecaster that has seen these outputs end, one after another."""
    forecaster = Forecaster(**options)
    for step, length in enumerate(lengths):
        forecaster.note_finish(started=step - len(lengths), written=length, stopped=stopped)
    return forecaster


def budget_for(forecaster, counts, requests, *, step=0, num_waiting=1000, **options):
    given = {"list_running": lambda: requests, "running_lens": [each.length for each in requests]}
    return AdmissionBudget(counts, forecaster=forecaster, step=step, num_waiting=num_waiting, **given, **options)


def num_admitted(budget, prompt, asked, **options):
    count = 0
    while count < 5000 and budget.admit(budget.quote(prompt_tokens=prompt, max_new_tokens=asked, **options)):
        count += 1
    return count
