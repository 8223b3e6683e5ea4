"""Checks one operation's candidates against the reference, and times them."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch

from fusedpool.autotune.workloads import Workload, forms_of
from fusedpool.pools.selfcheck import check_backend
from fusedpool.profiles.timing import Calls, Effort, Repeated, Time, time_trials
from fusedpool.runtime.backends import first_line, load_kernel, why_unsound, with_settings
from fusedpool.runtime.device import Device, open_device
from fusedpool.runtime.launcher import Launcher
from fusedpool.tuning.settings import ANY_WORK, Bucket, Setting


@dataclass(frozen=True)
class Score:
    """Microseconds for one call, as the mean over the operation's forms."""

    host: float
    device: float  # 0 on the host, where the kernel's time is part of the call's
    noise: float  # how far the total may be off, at about 95% confidence

    @property
    def total(self) -> float:
        return self.host + self.device


def _uncertainty(time: Time) -> float:
    """How far a median may be off, at about 95% confidence: the notch of a box plot."""
    return 1.57 * (time.p75 - time.p25) / math.sqrt(time.samples)


class Contest:
    """The candidates of one operation on one device. A setting that fails goes into `dropped` for good."""

    def __init__(self, operation: str, new_device: Callable[[], Device], variant: str) -> None:
        self.operation = operation
        self.dropped: dict[Setting, str] = {}
        self._new_device, self._variant = new_device, variant  # `variant` runs the calls that set each trial up
        self._torch_device = new_device().torch_device
        self._launchers: list[Launcher] = []
        self._workloads: list[Workload] = []
        self._expected: list[list[bytes]] = []
        self._size = 0
        self._vetted: set[Setting] = set()

    def set_size(self, size: int) -> None:
        """Build this size's scratch pools, which all candidates share, and learn what the reference makes of them."""
        forms = forms_of(self.operation, size)
        self._size, self._launchers = size, []

        # A new function each time, since the marker functions remember the back end that a function gave them.
        def backend(device: Device, operations: Iterable[str]) -> Launcher:
            self._launchers.append(with_settings(self._variant, {})(device, set(operations) - {self.operation}))
            return self._launchers[-1]

        self._workloads = [form(self._new_device(), backend) for form in forms]
        self._expected = [form(open_device("cpu"), "reference").observe() for form in forms]

    def admit(self, setting: Setting) -> bool:
        """Whether `setting` compiles, and gives the reference's results and state at this size."""
        if setting in self.dropped:
            return False
        stage = "does not compile"
        try:
            load_kernel(self._new_device(), self.operation, setting)
            stage = f"fails at size {self._size:,}"
            self._use(setting)
            if [workload.observe() for workload in self._workloads] != self._expected:
                self.dropped[setting] = f"differs from the reference at size {self._size:,}"
        except Exception as error:  # Each compiler and runtime has error types of its own.
            self.dropped[setting] = f"{stage}: {first_line(error)}"
            self._check_device(setting)
        return setting not in self.dropped

    def vet(self, setting: Setting) -> bool:
        """Whether `setting` passes the self-check, which has the faults, repeats and partial pages that trials lack."""
        if setting not in self._vetted:
            self._vetted.add(setting)
            if difference := why_unsound(self._new_device(), self._variant, {self.operation: setting}, check_backend):
                self.dropped[setting] = f"fails the self-check: {difference}"
                self._check_device(setting)
        return setting not in self.dropped

    def time(self, settings: Sequence[Setting], effort: Effort) -> dict[Setting, Score]:
        """Time the settings in turns, so that a change in the machine's speed falls on all alike."""
        trials = [Repeated(self._calls(w, setting)) for setting in settings for w in self._workloads]
        times, count = time_trials(trials, self._torch_device, effort), len(self._workloads)
        scores = {}
        for index, setting in enumerate(settings):
            own = times[index * count : (index + 1) * count]
            host, device = [time for time, _ in own], [time for _, time in own if time is not None]
            scores[setting] = Score(
                host=sum(time.median for time in host) / count,
                device=sum(time.median for time in device) / count,
                noise=math.hypot(*map(_uncertainty, host + device)) / count,
            )
        return scores

    def _check_device(self, suspect: Setting) -> None:
        """Raise if the device is unusable. After a bad address, a GPU would fail every later candidate too."""
        try:
            torch.zeros(1, device=self._torch_device).cpu()
        except RuntimeError as error:
            raise RuntimeError(f"{suspect} {self.dropped[suspect]}, and left the device unusable") from error

    def _calls(self, workload: Workload, setting: Setting) -> Calls:
        while True:
            self._use(setting)
            yield workload.prepare()

    def _use(self, setting: Setting) -> None:
        for launcher in self._launchers:
            launcher.use(self.operation, [Bucket(ANY_WORK, setting)])
