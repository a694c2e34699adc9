"""Limits that hold across processes, with nothing but the store.

meter.py    what one limit has been charged, and when it next has room
tickets.py  the requests that wait, have been called, or hold a place
desk.py     the one transaction that changes either
"""
