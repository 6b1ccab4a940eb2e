"""A prefix cache of full blocks that never evicts."""


class BlockCache:
    def __init__(self, block_tokens):
        self.block_tokens = block_tokens
        self.blocks = set()
        self.checkpoints = set()

    def prefill(self, ids, salt=None, checkpoints_only=False):
        """Store a prompt and return how many of its tokens were cached. As in vLLM, never the last."""
        cached_tokens, key, matching = 0, hash(salt), True
        for end in range(self.block_tokens, len(ids) + 1, self.block_tokens):
            key = hash((key, *ids[end - self.block_tokens : end]))
            matching = matching and key in self.blocks and end < len(ids)
            if matching and (key in self.checkpoints or not checkpoints_only):
                cached_tokens = end
            self.blocks.add(key)
        self.checkpoints.add(key)
        return cached_tokens
