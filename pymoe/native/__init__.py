"""The fork's libraries, as Python calls them. Only importing `libllama` loads them."""
