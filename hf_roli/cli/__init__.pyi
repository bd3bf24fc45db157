from .commands import command_line as command_line
from .commands import parse_train_flags as parse_train_flags
