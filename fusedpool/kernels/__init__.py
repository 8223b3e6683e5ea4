"""The operations, on every back end. Private: import the public names from `fusedpool`."""
