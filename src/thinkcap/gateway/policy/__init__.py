"""What the operator has set: keys, origins, defaults and ceilings."""
