"""All that is on disk: storage, records, leases, checkpoints and the tables made of them."""
