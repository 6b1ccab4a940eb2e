"""What outlives the process, in the data folder."""
