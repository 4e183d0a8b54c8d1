"""`python -m nnunet_mlm`, which is how `torchrun` starts the command."""

from nnunet_mlm.cli import main

main()
