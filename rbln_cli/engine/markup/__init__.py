"""How a model marks its thinking and its tool calls within a reply.

`format.py` says which markup a reply has. From that, `parser.py` splits the reply as it comes, and
`grammar.py` holds it to that markup. `calls.py` has each family's way to write a call.
`schemas.py` prepares the tools' schemas, and `values.py` spells their values in `lark.py`'s rules.
"""
