"""What generates: a file for each kind of server, and `embedded` for the engines that run in this process."""
