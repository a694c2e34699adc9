import re

from waypost import open_store


async def test_sqlite_uses_each_index_whose_condition_a_comparison_implies():
    async def unused(tx):
        missed, indexes = [], await tx.rows("SELECT name, tbl_name, sql FROM sqlite_schema WHERE type = 'index'")
        for name, table, sql in indexes:
            if found := re.search(r"\(([\w, ]+)\)\s+WHERE (\w+) IS NOT NULL$", sql or ""):
                columns = found[1].split(", ")
                conditions = " AND ".join(f"{column} = 1" for column in columns[: columns.index(found[2]) + 1])
                [(*_, plan)] = await tx.rows(f"EXPLAIN QUERY PLAN SELECT * FROM {table} WHERE {conditions}")
                missed += [name] * (name not in plan)
        return missed

    assert await open_store("memory://").database.read(unused) == []
