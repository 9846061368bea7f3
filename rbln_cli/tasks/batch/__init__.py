"""`rbln run --input`: files of requests, resuming them, and running them on Ray."""
