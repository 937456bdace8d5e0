"""The engine as its callers see it: requests in flight, controls, and the Python `Engine`."""
