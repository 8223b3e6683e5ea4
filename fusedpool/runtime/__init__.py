"""Gets a call to its kernel: argument checks, uploads and streams, the compilers, and the launcher."""
