"""What the API returns. Each result displays itself, and has `to_frame()`."""
