"""The intermediate representation: graphs, types, symbolic dimensions, scalar expressions and primitives."""
