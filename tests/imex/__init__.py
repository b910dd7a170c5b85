"""What imexd assumes of nvidia-imex and nvidia-imex-ctl, and a harness that checks it."""
