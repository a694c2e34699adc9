"""The one way by which text gets into a table, and out again: compressed, and encrypted if the store has a key.

Each transaction has a `sealer`, which the `keyring` gives it once it has checked this process's keys against the
store's. `columns` lists all that is sealed, and `stores/resealing.py` walks that list to encrypt a store or to
change its key.
"""
