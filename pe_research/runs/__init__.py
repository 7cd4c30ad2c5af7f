"""What a run is: the config's keys, a run's identity, plug-ins, and the catalogue of names."""
