"""The client for Hugging Face and its mirrors."""
