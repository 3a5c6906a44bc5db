"""The database: jobs, and the events that clients read."""
