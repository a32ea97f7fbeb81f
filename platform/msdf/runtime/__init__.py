"""Everything that imports Ray."""

HEAD = "node:__internal_head__"  # the resource that only a head node has
