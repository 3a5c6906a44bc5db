"""The Ray cluster that the service runs jobs on, embedded or external, and the client of its Jobs API."""
