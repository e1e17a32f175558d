"""The layers of a network that work on whole rows: softmaxes, normalizations and losses."""
