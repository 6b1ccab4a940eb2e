"""The conversations that the bench replays. Replies are scripted, so every arm sends the same."""
