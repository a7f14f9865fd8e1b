#!/bin/bash
# Qualifies the nodes of one job. Give the shape on the command line, and any options of `run` after the script:
#
#   sbatch --nodes=64 --ntasks-per-node=8 --gpus-per-node=8 qualify.sbatch --suite standard --repeats 20
#
# The job exits with 0 if clean, 1 if corrupt, 2 on bad usage and 3 if inconclusive.
#SBATCH --job-name=collective-truth
#SBATCH --output=collective-truth-%j.out
#SBATCH --open-mode=append
#SBATCH --requeue

# A requeued job keeps its id, and so finds its own folder again.
out=${RUN_FOLDER:-runs/qualify-$SLURM_JOB_ID}
resume=()
[[ -e $out/plan.json ]] && resume=(--resume)

# One rank's exit must not end the others: rank 0 still has the verdict to print.
srun --kill-on-bad-exit=0 --wait=0 collective-truth run --out "$out" "${resume[@]}" "$@"
code=$?

# srun gives the highest code of any task, and a run that stopped early may have found corruption all the same.
if ((code > 2)); then
    collective-truth report "$out" >/dev/null
    (($? == 1)) && exit 1
    exit 3
fi
exit "$code"
