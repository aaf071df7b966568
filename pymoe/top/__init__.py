"""`pymoe top`: `samples` asks a server, `views` turns samples into rates, and `screen` words them."""
