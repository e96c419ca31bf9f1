"""Gives each job the files that it would see if the lab's jobs ran in turn, at the moment of submission.

A small C library is preloaded into a job's processes, and decides which file each path leads to. It sees the
calls of Python, torch and the shell alike. An overlay in a namespace would not serve: Docker and Ubuntu 24.04
refuse one, and it would hide a job's logs until the end, and jobs' databases and locks from each other.

| File | Job |
|---|---|
| snapshot.py | Copies the user's code and configuration at submission. |
| library.py | Compiles the C files, once for each machine. |
| claims.py | Names the records that the library and the keepers share, and prepares a job's. |
| isolator.py | Loads the library into a job, and tells those who wait for the job whether it is idle. |
| calls.c | Stands in for the C library's functions. |
| rules.c | Decides which file a job gets. Read this first. |
| waits.c | Makes a job wait for another. |
| folders.c | Lists, makes, removes and renames folders as a job sees them. |
| processes.c | Stays loaded in the programs that a job starts, and records how a script ends. |
| paths.c, records.c | Give each file one name; read and write the records. |
| versions.py | Keeps each version in its job's output folder, once a job has ended. |
"""
