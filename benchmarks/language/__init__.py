"""Language models for the generation suite: their files, and the engines that run them."""
