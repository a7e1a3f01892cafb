# shellcheck shell=bash
# The body of every itw batch job. A job script sources this file, then calls
#
#     itw_job STRATEGY COMMAND...
#
# which starts COMMAND once per worker, again after a lost node, and requeues the job if its run
# was interrupted. An empty STRATEGY keeps the program's own. A first word of "python" means the
# site's interpreter.

# shellcheck source=itw/cli/restarts.sh
source "${BASH_SOURCE[0]%job.sh}restarts.sh" || return

itw_say() {
    printf 'itw: %s\n' "$*" >&2
}

itw_fail() {
    itw_say "error: $*"
    exit 1
}

# One task of an array has the array's own id, which Slurm reads as all of its tasks.
itw_job_id=${SLURM_ARRAY_JOB_ID:-${SLURM_JOB_ID:-}}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}

# Prints what squeue says of this job. A busy controller gets a minute to answer.
itw_job_field() (
    # Slurm's signals can reach every process of the job, and the answer is needed most then.
    trap '' TERM USR1
    unset "${!SQUEUE_@}" SLURM_CLUSTERS
    for pause in 1 2 4 8 16 32 0; do
        answer=$(SLURM_TIME_FORMAT=%s squeue --noheader --states=all --jobs="$itw_job_id" "$1") &&
            [[ -n $answer ]] && echo "$answer" && exit
        sleep "$pause"
    done
    exit 1
)

itw_load_site() {
    local name min_nodes=${ITW_MIN_NODES:-} max_restarts=${ITW_MAX_RESTARTS:-}
    if [[ -n ${ITW_SITE:-} ]]; then
        [[ -f $ITW_SITE ]] || itw_fail "The site file $ITW_SITE does not exist. Correct ITW_SITE."
        itw_say "Site settings: $ITW_SITE"
        # shellcheck source=/dev/null
        source "$ITW_SITE" || itw_fail "The site file $ITW_SITE ended with an error."
        # The job's own logic must outlive a failing command.
        set +eu
    fi
    # What was asked for this job wins over the site's default.
    ITW_MIN_NODES=${min_nodes:-${ITW_MIN_NODES:-}}
    ITW_MAX_RESTARTS=${max_restarts:-${ITW_MAX_RESTARTS:-3}}
    for name in ITW_{TIME_MARGIN,GPUS_PER_NODE,MIN_NODES,MAX_RESTARTS,NODE_TIMEOUT}; do
        [[ ${!name:-0} =~ ^(0|[1-9][0-9]*)$ ]] ||
            itw_fail "$name must be a whole number, not '${!name}'."
    done
    if [[ -n ${ITW_INTERFACE:-} ]]; then
        export GLOO_SOCKET_IFNAME=$ITW_INTERFACE NCCL_SOCKET_IFNAME=$ITW_INTERFACE
    fi
}

# Sets `gpus`, the number on each node, and `gpu_request`, what srun must be told to get them.
itw_count_gpus() {
    gpus=${ITW_GPUS_PER_NODE:-${SLURM_GPUS_ON_NODE:-0}}
    gpu_request=()
    [[ -z ${ITW_GPUS_PER_NODE:-} ]] && ((gpus > 0)) || return 0
    # A step inherits the job's request. That fits one task per GPU only if it is per node alone,
    # and for as many as were granted: --exclusive grants all, whatever was asked.
    local counts per_node="gpu(:[^:,]+)?[:=]$gpus(,|\$)"
    if [[ -z ${SLURM_GPUS:-}${SLURM_GPUS_PER_TASK:-} ]]; then
        [[ ! $(itw_job_field --format=%b) =~ $per_node ]] || return 0
    fi
    unset SLURM_GPUS SLURM_GPUS_PER_TASK SLURM_TRES_PER_TASK SLURM_TRES_BIND SLURM_GPU_BIND
    gpu_request=(--gpus-per-node="$gpus")
    counts=$(scontrol --details show job "$itw_job_id" |
        sed -nE 's/^ +Nodes=.* GRES=.*gpu(:[^:(,]+)?:([0-9]+)\(.*/\2/p' | sort -u | paste -sd /)
    [[ $counts != */* ]] ||
        itw_fail "The nodes were granted unequal numbers of GPUs ($counts). Use --gpus-per-node," \
            "and with --exclusive, nodes of one kind."
}

# Prints a line for each node in use, from a list such as "8(x2),4": two nodes of 8 and one of 4.
itw_per_node() {
    local entry times index=0
    for entry in ${1//,/ }; do
        times=1
        [[ ! $entry =~ x([0-9]+) ]] || times=${BASH_REMATCH[1]}
        while ((times--)); do
            [[ " ${nodes[*]} " != *" ${granted[index]} "* ]] || echo "${entry%%(*}"
            ((++index))
        done
    done
}

# Sets `layout`, srun's options for one task per worker.
itw_plan_workers() {
    local cpus per_node workers threads names count=${#nodes[@]}
    cpus=$(itw_per_node "$SLURM_JOB_CPUS_PER_NODE" | sort -n | head -n 1)
    per_node=$((gpus > 0 ? gpus : ${SLURM_NTASKS_PER_NODE:-0}))
    names=$(IFS=, && scontrol show hostlist "${nodes[*]}")
    layout=(--nodes="$count" "${gpu_request[@]}")
    # Slurm counts a failed step's CPUs and GPUs as taken until its lost node is declared down.
    ((steps == 0)) || layout+=(--overlap --nodelist="$names")
    if ((per_node == 0 && ${SLURM_NTASKS:-${#granted[@]}} != ${#granted[@]})); then
        workers=$(($(itw_per_node "$SLURM_TASKS_PER_NODE" | paste -sd +)))
        threads=${SLURM_CPUS_PER_TASK:-1}
    else
        ((per_node > 0)) || per_node=1
        workers=$((count * per_node))
        threads=$((cpus / per_node))
        layout+=(--ntasks-per-node="$per_node")
    fi
    if ((threads == 0)); then
        itw_say "WARNING: $per_node workers share $cpus CPU(s) on each node." \
            "Ask for more with --cpus-per-gpu."
        threads=1
        layout+=(--overcommit)
    fi
    layout+=(--ntasks="$workers" --cpus-per-task="$threads")
    unset SLURM_CPUS_PER_GPU SLURM_NTASKS_PER_GPU
    export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$threads}

    itw_say "Job $SLURM_JOB_ID: $workers worker(s) on $count node(s), $names," \
        "with $threads CPU(s) each and $gpus GPU(s) per node."
    ((gpus > 0)) ||
        itw_say "WARNING: NO GPU WAS GRANTED, SO THIS JOB RUNS ON CPU. Ask with --gpus-per-node=N."
}

# Runs a short command on one node, beside whatever else the job has there.
itw_on_node() {
    timeout --signal=KILL "${ITW_NODE_TIMEOUT:-30}" srun --overlap --nodelist="$1" --nodes=1 \
        --ntasks=1 --ntasks-per-node=1 --cpus-per-task=1 "${gpu_request[@]}" "${@:2}" </dev/null
}

# Sets `meeting`, the variable that makes the workers meet on ITW_INTERFACE. Without it they use
# the first node's name, which may belong to another network.
itw_choose_meeting() {
    meeting=()
    [[ -n ${ITW_INTERFACE:-} && -z ${MASTER_ADDR:-} ]] && ((${#nodes[@]} > 1)) || return 0
    local interface=${ITW_INTERFACE%%,*} where=() shown
    [[ ${nodes[0]} == "${SLURMD_NODENAME:-}" ]] || where=(itw_on_node "${nodes[0]}")
    shown=$(PATH=$PATH:/usr/sbin:/sbin "${where[@]}" ip -4 address show dev "$interface")
    [[ $shown =~ inet\ ([0-9.]+) ]] ||
        itw_fail "${nodes[0]} has no IPv4 address on $interface. Correct ITW_INTERFACE."
    meeting=("MASTER_ADDR=${BASH_REMATCH[1]}")
}

# Prints the option that brings this node's GPUs into a container, given its folder of devices.
itw_gpu_option() {
    [[ ! " ${ITW_IMAGE_OPTIONS[*]} " =~ \ --(nv|nvccli|rocm)[\ =] ]] || return 0
    # A node with NVIDIA cards may also have an AMD one for its display.
    if [[ -e $1/kfd && ! -e $1/nvidiactl ]]; then echo --rocm; else echo --nv; fi
}

# Sets `container`, the words that run a command inside the site's image.
itw_choose_container() {
    local program unpack=--unsquash
    [[ -e $ITW_IMAGE ]] || itw_fail "The image $ITW_IMAGE does not exist. Correct ITW_IMAGE."
    program=$(command -v apptainer || command -v singularity) ||
        itw_fail "ITW_IMAGE needs apptainer or singularity on PATH." \
            "Load its module in the site file."
    container=("$program" exec)
    # A FUSE process serves a mounted image. Slurm's signals reach it too, and the workers then die
    # of a bus error instead of saving. An unpacked image needs no such process.
    if [[ $program == */singularity ]]; then
        # SingularityCE has another name for it, and releases without either use no FUSE.
        unpack=$("$program" exec --help | grep -owE -m 1 -- '--unsquash|--tmp-sandbox' | head -n 1)
    fi
    [[ -d $ITW_IMAGE || -z $unpack ]] || container+=("$unpack")
    ((gpus == 0)) || mapfile -t -O "${#container[@]}" container < <(itw_gpu_option /dev)
    container+=("${ITW_IMAGE_OPTIONS[@]}" "$ITW_IMAGE")
}

# Sets `python`, and `container`, which is empty without an image.
itw_choose_runtime() {
    container=()
    if [[ -n ${ITW_IMAGE:-} ]]; then
        itw_choose_container
        python=${ITW_PYTHON:-python}
        itw_say "Image: $ITW_IMAGE"
        return
    fi
    # An environment that the site file activated wins over the one that the job came from.
    if [[ -z ${ITW_PYTHON:-} && ${VIRTUAL_ENV:-}:${CONDA_PREFIX:-} == "$active_before_site" ]]; then
        ITW_PYTHON=${ITW_DEFAULT_PYTHON:-}
    fi
    python=$(command -v "${ITW_PYTHON:-python}") ||
        itw_fail "There is no ${ITW_PYTHON:-python} on $HOSTNAME. Run 'make setup', or set" \
            "ITW_PYTHON in the site file."
    itw_say "Python: $python"
    # DeepSpeed looks for ninja, which pip puts beside the interpreter.
    PATH=${python%/*}:$PATH
}

itw_export_overrides() {
    local any_python=("${container[@]}" "$python")
    # Not worth unpacking an image for, if the node has a Python of its own.
    if ((${#container[@]})) && python3 -c 'import json' 2>/dev/null; then
        any_python=(python3)
    fi
    ITW_OVERRIDES=$("${any_python[@]}" -c '
import json, os, sys

strategy, restarts = sys.argv[1:]
try:
    overrides = {**json.loads(os.environ.get("ITW_OVERRIDES") or "{}")}
except (ValueError, TypeError):
    sys.exit("itw: error: ITW_OVERRIDES must be a JSON object, such as {\"epochs\": 3}.")
if strategy:
    overrides["strategy"] = strategy
if int(restarts):
    overrides["continue_job"] = True
print(json.dumps(overrides))' "$1" "$((${SLURM_RESTART_COUNT:-0} + steps))") || exit
    export ITW_OVERRIDES
    itw_say "Trainer overrides: $ITW_OVERRIDES"
}

itw_export_deadline() {
    local times start end margin=${ITW_TIME_MARGIN:-}
    unset ITW_DEADLINE
    times=$(itw_job_field --format='%S %e') || itw_fail "squeue cannot say when this job ends."
    read -r start end <<<"$times"
    # Slurm gives a job without a time limit one year.
    [[ $end =~ ^[0-9]+$ ]] && ((end - start < 365 * 86400)) || return 0
    if [[ -z $margin ]]; then
        margin=$(((end - start) / 4))
        ((margin < 300)) || margin=300
    elif ((margin >= end - start)); then
        itw_fail "ITW_TIME_MARGIN ($margin s) leaves nothing of the job's $((end - start)) s." \
            "Lower it, or raise --time."
    fi
    export ITW_DEADLINE=$((end - margin))
    itw_say "An unfinished run saves $margin s before the time limit," \
        "at $(date --date="@$ITW_DEADLINE")."
}

# Passes its input on to stderr, and prints the reports of failed tasks: srun's and the watchdog's.
itw_pick_failures() {
    local by_srun='srun: error: \K(\S+: tasks? [0-9,-]+: |Node failure on ).*'
    trap '' INT TERM USR1
    { tee >(grep -aoP --line-buffered "$by_srun|$itw_died") >&2; } | cat
}

# Runs the workers to their end, and returns the exit code of the first that failed.
itw_run_workers() {
    local errors failures picker step status ticks=0 patience=20
    # SIGUSR1 is ignored until a trainer listens for it, so that an early warning kills nothing.
    local prelude='trap "" USR1'
    # Where Slurm does not fence devices off, the node's GPUs belong to other jobs.
    ((gpus > 0)) || prelude+='; export CUDA_VISIBLE_DEVICES='
    failures=$(mktemp) || itw_fail "The job cannot write a temporary file. Correct TMPDIR."
    exec {errors}> >(itw_pick_failures >"$failures")
    picker=$!
    # srun gets a process group of its own, as it answers this one's SIGTERM with SIGKILL.
    set -m
    (
        trap '' USR1
        # The job outlives a node, but this step must not.
        unset SLURM_NO_KILL
        exec env "${meeting[@]}" srun "${layout[@]}" --kill-on-bad-exit=1 --export=ALL \
            "${ITW_SRUN_OPTIONS[@]}" "${container[@]}" \
            sh -c "$prelude"'; exec "$@"' worker "$@" 2>&"$errors"
    ) &
    step=$!
    set +m
    exec {errors}>&-
    while { kill -0 "$step" || kill -0 "$picker"; } 2>/dev/null; do
        # Repeated, because the workers may not have been listening yet.
        [[ -z $warned ]] || kill -USR1 "$step" 2>/dev/null
        # srun would wait for a lost node until Slurm declares it down, minutes later. A worker
        # that exited has said why; about one that was killed, the others get 10 s to speak.
        if [[ -s $failures ]] && first_failure=$(grep -vxF -m 1 "$itw_died" "$failures"); then
            [[ $first_failure != *"exit code"* ]] || patience=2
            ((ticks++ < patience)) || break
        fi
        sleep 0.5 &
        wait $!
    done
    kill -KILL "$step" 2>/dev/null
    wait "$step" 2>/dev/null
    status=$?
    first_failure=$(grep -vxF -m 1 "$itw_died" "$failures")
    all_failures=$(<"$failures")
    rm -f "$failures"
    # srun returns the highest code, often that of the survivors that it ended itself.
    if ((status != 0)) && [[ $first_failure =~ exit\ code\ ([0-9]+)$ ]]; then
        return "${BASH_REMATCH[1]}"
    elif ((status != 0)) && [[ $first_failure == *": Killed" ]]; then
        return 137
    fi
    return "$status"
}

# Ends the job by requeueing it, given what has happened to the run.
itw_requeue() {
    local state again="Submit it again with ITW_OVERRIDES='{\"resume\": \"auto\"}' set."
    # Requeueing blindly would revive a cancelled job.
    if ! state=$(itw_job_field --format=%T); then
        itw_say "error: $1 squeue does not answer, so the job is not requeued. $again"
        exit 75
    elif [[ $state != RUNNING ]]; then
        # It was cancelled, or Slurm is requeueing it already.
        itw_say "$1 Slurm is ending the job ($state)."
        itw_may_return=1
        exit 143
    fi
    itw_say "$1 Requeueing job $itw_job_id."
    # Slurm's SIGTERM can arrive before its answer, and a killed scontrol looks like a refusal.
    trap '' TERM
    scontrol requeue "$itw_job_id" && itw_may_return=1 && exit 0
    itw_say "error: Slurm refused to requeue the job, so the run is unfinished. $again"
    exit 75
}

# Given the workers' exit code, ends or requeues the job. Returns only if they are to start again.
itw_finish() {
    local status=$1 cause
    cause=$(cat "$ITW_INTERRUPTED_FILE" 2>/dev/null)
    rm -f "$ITW_INTERRUPTED_FILE"
    if ((status == 143)) && [[ $(itw_job_field --Format=PreemptTime) =~ ^[0-9] ]]; then
        itw_requeue "The job was pre-empted while no trainer was running."
    elif ((status != 0)); then
        itw_say "The workers ended with exit code $status${first_failure:+ ($first_failure)}."
        itw_recover || exit "$status"
    elif [[ -z $cause ]]; then
        exit 0
    elif [[ $cause == SIGINT ]]; then
        itw_say "The run was saved, and stopped on request (SIGINT)."
        exit 130
    else
        itw_requeue "The run was saved ($cause)."
    fi
}

itw_job() {
    [[ -n ${SLURM_JOB_ID:-} ]] || itw_fail "This is a Slurm job script. Submit it with sbatch."
    local strategy=$1 warned='' active_before_site granted nodes steps=0
    local gpus gpu_request layout meeting python container first_failure all_failures
    shift
    trap 'warned=1' USR1 TERM
    active_before_site=${VIRTUAL_ENV:-}:${CONDA_PREFIX:-}
    itw_load_site
    # Rank 0 and this script may be on different nodes, so the files are not in /tmp.
    [[ -w . ]] || itw_fail "The job cannot write to $PWD. Choose another folder with --chdir."
    export ITW_INTERRUPTED_FILE=$PWD/.itw-$SLURM_JOB_ID.interrupted
    rm -f "$ITW_INTERRUPTED_FILE"
    export PYTHONUNBUFFERED=1
    mapfile -t granted < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
    nodes=("${granted[@]}")

    itw_prepare_restarts
    itw_count_gpus
    itw_choose_runtime
    itw_export_deadline
    [[ $1 != python ]] || set -- "$python" "${@:2}"
    for (( ; ; steps++)); do
        itw_plan_workers
        itw_choose_meeting
        itw_export_overrides "$strategy"
        itw_run_workers "$@"
        itw_finish $?
    done
}

# itw_step NODES WORKERS GPUS STEPS COMMAND...
#
# Runs COMMAND as a step that leaves the rest of the allocation to others. It gets WORKERS tasks and
# GPUS on each of NODES nodes, and its share of a node that STEPS such steps use at once.
itw_step() {
    local count=$1 per_node=$2 gpus=$3 steps=$4 active_before_site granted nodes cpus layout
    local python container prelude='trap "" USR1'
    shift 4
    active_before_site=${VIRTUAL_ENV:-}:${CONDA_PREFIX:-}
    itw_load_site
    mapfile -t granted < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
    nodes=("${granted[@]}")
    itw_choose_runtime
    itw_export_deadline
    [[ $1 != python ]] || set -- "$python" "${@:2}"

    cpus=$(($(itw_per_node "$SLURM_JOB_CPUS_PER_NODE" | sort -n | head -n 1) / steps / per_node))
    ((cpus > 0)) || cpus=1
    layout=(--exact --nodes="$count" --ntasks=$((count * per_node)) --ntasks-per-node="$per_node")
    layout+=(--cpus-per-task="$cpus")
    # A step takes all of the job's memory and GPUs unless it names its own, and the others wait.
    ((${SLURM_MEM_PER_NODE:-0} == 0)) || layout+=(--mem=$((SLURM_MEM_PER_NODE / steps)))
    unset SLURM_GPUS SLURM_GPUS_PER_{NODE,TASK} SLURM_TRES_{PER_TASK,BIND} SLURM_GPU_BIND
    unset SLURM_CPUS_PER_GPU SLURM_NTASKS_PER_GPU SLURM_NO_KILL MASTER_ADDR MASTER_PORT
    if ((gpus == 0)); then
        layout+=(--gres=none)
        prelude+='; export CUDA_VISIBLE_DEVICES='
    elif [[ -z ${ITW_GPUS_PER_NODE:-} ]]; then
        layout+=(--gpus-per-node="$gpus")
    fi
    export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$cpus} PYTHONUNBUFFERED=1
    exec srun "${layout[@]}" --kill-on-bad-exit=1 --export=ALL "${ITW_SRUN_OPTIONS[@]}" \
        "${container[@]}" sh -c "$prelude"'; exec "$@"' worker "$@"
}
