"""What kind of archive a zip is, and writing one."""
