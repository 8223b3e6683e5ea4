"""Checks one operation's candidates against the reference, and times them."""

import math
from collections.abc import Callable, Iterable, Sequence
from statistics import fmean

import torch

from fusedpool.autotune.workloads import Workload, forms_of
from fusedpool.pools.selfcheck import check_backend
from fusedpool.profiles.timing import Calls, Effort, Repeated, Timing, time_trials
from fusedpool.runtime.backends import first_line, load_kernel, why_unsound, with_settings
from fusedpool.runtime.device import Device, open_device
from fusedpool.runtime.launcher import Launcher
from fusedpool.tuning.settings import ANY_WORK, Bucket, Setting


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
            self._drop(setting, f"{stage}: {first_line(error)}")
        return setting not in self.dropped

    def vet(self, setting: Setting) -> bool:
        """Whether `setting` passes the self-check, which has the faults, repeats and partial pages that trials lack."""
        if setting not in self._vetted:
            self._vetted.add(setting)
            if difference := why_unsound(self._new_device(), self._variant, {self.operation: setting}, check_backend):
                self._drop(setting, f"fails the self-check: {difference}")
        return setting not in self.dropped

    def time(self, settings: Sequence[Setting], effort: Effort) -> dict[Setting, Timing]:
        """Each setting's time, as the mean over the operation's forms."""
        trials = [Repeated(self._calls(workload, setting)) for setting in settings for workload in self._workloads]
        times, scores = iter(time_trials(trials, self._torch_device, effort)), {}
        for setting in settings:
            host, device, noise = zip(*(next(times) for _ in self._workloads), strict=True)
            scores[setting] = Timing(fmean(host), fmean(device), math.hypot(*noise) / len(noise))
        return scores

    def _drop(self, setting: Setting, reason: str) -> None:
        """Raises if the device is unusable. After a bad address, a GPU would fail every later candidate too."""
        self.dropped[setting] = reason
        try:
            torch.zeros(1, device=self._torch_device).cpu()
        except RuntimeError as error:
            raise RuntimeError(f"{setting} {reason}, and left the device unusable") from error

    def _calls(self, workload: Workload, setting: Setting) -> Calls:
        while True:
            self._use(setting)
            yield workload.prepare()

    def _use(self, setting: Setting) -> None:
        for launcher in self._launchers:
            launcher.use(self.operation, [Bucket(ANY_WORK, setting)])
