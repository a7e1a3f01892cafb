# shellcheck shell=bash
# What the job scripts share: `source common.sh STRATEGY [SCRIPT|CONFIG [ARGS...]]`.
# This file adds the checkout's defaults to the job body that `itw submit` uses as well.

itw_root=$(cd -P "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# shellcheck source=itw/cli/job.sh
source "$itw_root/itw/cli/job.sh"

[[ -v ITW_SITE || ! -f $itw_root/slurm/site.sh ]] || ITW_SITE=$itw_root/slurm/site.sh
[[ ! -x $itw_root/.venv/bin/python ]] || ITW_DEFAULT_PYTHON=$itw_root/.venv/bin/python

if (($# == 1)); then
    itw_job "$1" python "$itw_root/use_cases/mnist/train.py" --output "outputs/job-$SLURM_JOB_ID"
elif [[ ${2,,} == *.@(yaml|yml|json) ]]; then
    itw_job "$1" python -m itw run "${@:2}"
else
    itw_job "$1" python "${@:2}"
fi
