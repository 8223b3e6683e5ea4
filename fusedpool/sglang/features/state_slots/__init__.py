"""A Mamba model's state slots on demand: a request needs only its working slot, and checkpoints take what is left."""
