"""One file for each command: parse, call, print. Each imports the library only when it runs."""
