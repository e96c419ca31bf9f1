"""Tables of solo figures and pair slowdowns on one kind of device, and their CSV files."""
