#!/usr/bin/env bash
# Trains on 2 nodes with 4 GPUs each. Submit it from the checkout, after `make setup`. Flags are passed to `fit`:
#   sbatch scripts/train.sbatch --trainer.max_epochs 300
# If the nodes have no network access, first run: python -m lit_vision prepare --config vit_cifar
#SBATCH --job-name=lit-vision
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gres=gpu:4
#SBATCH --cpus-per-task=8
#SBATCH --time=01:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

# The run directory is derived from the job name and flags, so a requeued or resubmitted job resumes.
run_dir="runs/slurm/$SLURM_JOB_NAME${1:+-$(printf '%s\n' "$@" | cksum | cut -d ' ' -f 1)}"

# Two minutes before the time limit, SLURM sends USR1 to this shell. `fit` saves a checkpoint on SIGTERM.
trap 'time_limit_reached=1; scancel --signal=TERM "$SLURM_JOB_ID"' USR1
time_limit_reached=0

export SRUN_CPUS_PER_TASK=${SLURM_CPUS_PER_TASK:-1}  # srun 22.05 does not inherit it
srun --kill-on-bad-exit .venv/bin/python -m lit_vision fit --config vit_cifar --run_dir "$run_dir" "$@" &
wait $!
status=$?
if ((time_limit_reached)); then
    wait $!  # the trap interrupted the first wait
    status=$?
    ((status == 0)) || scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
