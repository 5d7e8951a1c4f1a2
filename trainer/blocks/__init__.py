"""One rank's shard of each kind of block.

Whatever is not linear in the shards, such as an output bias or dropout, runs on a rank's own tokens. The loss takes a
few tokens at a time, so full logits never exist. Under cp and all-to-all ep, the stock module runs on own tokens, and
the exchange is inside it.
"""
