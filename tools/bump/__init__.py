"""`genai-ops bump`: moves a pin, once the candidate has proved safe. docs/bump.md has the steps."""
