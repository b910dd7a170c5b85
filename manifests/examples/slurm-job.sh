#!/bin/sh
# sbatch this where /etc/default/imexd has IMEXD_CHANNELS=0. The prolog has waited for the links.
#SBATCH --nodes=2
#SBATCH --exclusive

# Share GPU memory between all of the job's nodes, as this user, before the real work begins.
srun --ntasks-per-node=1 imexd verify || exit
srun --label ls -l /dev/nvidia-caps-imex-channels/channel0
