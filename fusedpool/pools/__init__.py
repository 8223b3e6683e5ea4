"""The pools and their ledger. Private: import the public names from `fusedpool`."""
