#!/bin/sh
# sbatch this where /etc/default/imexd has IMEXD_CHANNELS=0. The prolog has waited for the links.
#SBATCH --nodes=2
#SBATCH --exclusive
srun --label ls -l /dev/nvidia-caps-imex-channels/channel0
