"""What the gateway does with a request that it has let in."""
