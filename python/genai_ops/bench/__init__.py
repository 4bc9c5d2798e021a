"""What `genai-ops bench`, `compare` and `tune` are made of. Only those commands are public."""
