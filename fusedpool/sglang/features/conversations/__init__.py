"""The `conversations` feature: a full server keeps histories cached, and starts their next turns first."""
