from tests.rig.tables import tables  # noqa: F401
