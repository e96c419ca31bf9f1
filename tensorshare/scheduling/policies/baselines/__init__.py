"""The policies that the default one is compared with: simple habits, and published schedulers."""
