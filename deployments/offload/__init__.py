"""Runs the routes of heavy requests in a second process, so that the ingress stays free for the others.

A thread would not do: parsing, validating, pickling and collecting millions of objects are single calls into C, which
hold the interpreter lock throughout. `api/weight.py` decides which requests are heavy.
"""
