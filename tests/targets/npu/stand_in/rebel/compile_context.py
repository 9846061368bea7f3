import uuid


class CompileContext:
    def __init__(self, use_weight_sharing=False):
        self.id, self.marked = uuid.uuid4().hex, []

    def mark_static_address(self, tensor, name=None):
        self.marked.append(tensor)
