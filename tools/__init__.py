"""What the build runs. Nothing here imports torch or genai_ops."""
