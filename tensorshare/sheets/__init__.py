"""The one reader of tables, as people and spreadsheets save them. Its errors name the file and the row.

`grid.py` cuts a text into rows. A format mends those if it has to, and `sheet.py` reads their cells.
Nothing here imports pandas, since a lab reads its bundled table on machines that lack it.
"""
