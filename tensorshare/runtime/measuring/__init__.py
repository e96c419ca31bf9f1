"""Times pairs on purpose. To the supervisor, a whole series of pairs is one job that has its device alone."""
