"""The processes of one machine, which train and evaluate units."""
