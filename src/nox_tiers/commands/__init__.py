"""What each session does, one module a tool."""
