"""The benchmarks behind `genai-ops bench`. Speed is always a ratio to a peer in the same run."""
