"""Registers this directory with nnU-Net's trainer search.

Python imports this module at every start, so it imports nothing but `os`.
"""

import os

_VARIABLE = "nnUNet_extTrainer"


def register_trainer_directory() -> None:
    """Append this directory to `nnUNet_extTrainer`, unless it is listed already."""
    trainer_directory = os.path.dirname(os.path.abspath(__file__))  # noqa: PTH100, PTH120
    directories = [directory for directory in os.environ.get(_VARIABLE, "").split(os.pathsep) if directory]
    if trainer_directory not in directories:
        os.environ[_VARIABLE] = os.pathsep.join([*directories, trainer_directory])
