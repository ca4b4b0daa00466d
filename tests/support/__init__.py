"""Models, scripts and servers that the tests share."""
