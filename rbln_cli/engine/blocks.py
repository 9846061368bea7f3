"""A pool of KV cache blocks, which is also the prefix cache. It handles integers only."""

from collections import OrderedDict


class BlockPool:
    """A full block may be published under a key that stands for everything up to its end. It is
    then never written again, may be shared, and outlives its users until its place is needed."""

    def __init__(self, num_blocks: int, window: int | None = None) -> None:
        self.num_blocks, self.window = num_blocks, window
        self._users: dict[int, int] = {}
        self._blank: list[int] = []
        self._touched = 0  # blocks from here on have never been used, and take no memory yet
        self._idle: OrderedDict[int, None] = OrderedDict()  # published, least recently used first
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def num_free_blocks(self) -> int:
        return self.num_blocks - len(self._users)

    def allocate(self) -> int:
        if self._blank:
            block = self._blank.pop()
        elif self._touched < self.num_blocks:
            block, self._touched = self._touched, self._touched + 1
        else:
            block, _ = self._idle.popitem(last=False)
            del self._block_of[self._key_of.pop(block)]
        self._users[block] = 1
        return block

    def find(self, key: bytes) -> int | None:
        return self._block_of.get(key)

    def users(self, block: int) -> int:
        return self._users.get(block, 0)

    def share(self, block: int) -> None:
        self._idle.pop(block, None)
        self._users[block] = self.users(block) + 1

    def publish(self, block: int, key: bytes) -> None:
        twin = self._block_of.get(key)
        if twin is not None and twin not in self._idle:
            return
        if twin is not None:  # an idle copy could be evicted from under the blocks after this one
            del self._idle[twin], self._key_of[twin]
            self._blank.append(twin)
        self._block_of[key], self._key_of[block] = block, key

    def release(self, block: int) -> None:
        self._users[block] -= 1
        if self._users[block] == 0:
            del self._users[block]
            if block in self._key_of:
                self._idle[block] = None
            else:
                self._blank.append(block)
