"""The embedded Ray, and the client of its Jobs API."""
