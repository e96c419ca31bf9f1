"""Keeping limits by accounting: pure rules, with no clock and no devices."""
