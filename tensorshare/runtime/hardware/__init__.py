"""The devices of this machine: how they are found, booked and read, and how jobs are placed on them."""
