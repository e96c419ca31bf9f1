"""The results that the API returns. Each displays itself, and has `to_frame()`."""
