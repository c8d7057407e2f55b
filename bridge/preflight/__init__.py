"""Checks to run before a cluster is booked."""
