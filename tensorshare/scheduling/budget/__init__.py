"""The accounting rules that keep jobs within their limits. They read no clock and touch no device."""
