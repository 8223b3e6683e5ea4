import pytest

from tests.rig.targets import EVERYDAY, params

# For a rule of the host's, which needs many launches and tells nothing more under an interpreter or a sanitizer.
on_quick_rigs = pytest.mark.parametrize("rig", params([t for t in EVERYDAY if not t.slow]), indirect=True)
