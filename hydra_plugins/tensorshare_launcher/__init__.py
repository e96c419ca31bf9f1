"""The Hydra launcher that `hydra/launcher=tensorshare` selects."""
