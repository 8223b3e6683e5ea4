import importlib.util
import os

import pytest

os.environ.setdefault("SGLANG_HOST_IP", "127.0.0.1")

WITHOUT_SGLANG = ("test_fingerprint.py", "test_status.py", "test_streams.py", "test_vote.py")
if importlib.util.find_spec("sglang") is None:
    collect_ignore = [name for name in os.listdir(os.path.dirname(__file__)) if name not in WITHOUT_SGLANG]


@pytest.fixture
def server():
    """A server configuration, with the plugin's hooks applied."""
    from sglang.srt.runtime_context import get_context

    from tests.sglang.parts import install_every_hook

    with get_context().override_server_args(page_size=4):
        install_every_hook()
        yield
