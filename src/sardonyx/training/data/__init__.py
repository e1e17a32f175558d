"""Training examples from the files that people have: folders of pictures, tables, text and chats."""

from sardonyx.training.data.chats import read_chats
from sardonyx.training.data.examples import Examples
from sardonyx.training.data.pictures import read_pictures
from sardonyx.training.data.tables import read_table

__all__ = ["Examples", "read_chats", "read_pictures", "read_table"]
