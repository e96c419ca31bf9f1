"""`doctor --full`, which runs real jobs and compares what is reported of them with their own figures."""
