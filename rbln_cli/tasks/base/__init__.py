"""What the tasks are built on."""
