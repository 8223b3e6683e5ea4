from tests.rig.tables import host_widths, tables  # noqa: F401
